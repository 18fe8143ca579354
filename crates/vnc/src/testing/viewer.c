/*
 * A VNC viewer without a window. libvncclient speaks the protocol; this only obeys commands.
 *
 * viewer HOST|SOCKET PORT ENCODINGS BITS_PER_PIXEL CA_FILE PASSWORD
 *
 * Each line of standard input is a command and its numbers. The answer is "WIDTH HEIGHT" on a line,
 * and after `poll` and `full` the pixels, as 32-bit 0xRRGGBB.
 */
#include <rfb/rfbclient.h>

static const char *ca_file, *password;
static long pixels_received;

static char *get_password(rfbClient *client) { return strdup(password); }

static rfbCredential *get_credential(rfbClient *client, int type) {
    rfbCredential *credential = calloc(1, sizeof *credential);
    if (type == rfbCredentialTypeX509) {
        credential->x509Credential.x509CACertFile = strdup(ca_file);
    } else {
        credential->userCredential.username = strdup("anyone");
        credential->userCredential.password = strdup(password);
    }
    return credential;
}

static rfbBool resize(rfbClient *client) {
    /* Not black, so that a part which is never sent shows. */
    size_t size = (size_t)client->width * client->height * 4;
    client->frameBuffer = memset(realloc(client->frameBuffer, size), 0x5A, size);
    pixels_received = 0;
    return TRUE;
}

static void count_pixels(rfbClient *client, int x, int y, int width, int height) {
    pixels_received += (long)width * height;
}

/* Handles one message, if it comes soon. */
static rfbBool receive(rfbClient *client) {
    /* The library's wait doesn't see what it has already read from the socket. */
    int ready = client->buffered > 0 ? 1 : WaitForMessage(client, 50000);
    return ready == 0 || (ready > 0 && HandleRFBServerMessage(client));
}

static rfbBool receive_everything(rfbClient *client) {
    pixels_received = 0;
    rfbBool ok = SendFramebufferUpdateRequest(client, 0, 0, client->width, client->height, FALSE);
    while (ok && pixels_received < (long)client->width * client->height)
        ok = receive(client);
    return ok;
}

static uint32_t level(uint32_t pixel, int shift, uint32_t max) {
    return (pixel >> shift & max) * 255 / max;
}

static void print_pixels(rfbClient *client) {
    const rfbPixelFormat *format = &client->format;
    int size = format->bitsPerPixel / 8;
    for (long index = 0; index < (long)client->width * client->height; index++) {
        uint32_t pixel = 0;
        memcpy(&pixel, client->frameBuffer + index * size, size);
        pixel = level(pixel, format->redShift, format->redMax) << 16 |
                level(pixel, format->greenShift, format->greenMax) << 8 |
                level(pixel, format->blueShift, format->blueMax);
        fwrite_unlocked(&pixel, sizeof pixel, 1, stdout);
    }
}

static rfbBool obey(rfbClient *client, const char *command, int a, int b, int c) {
    if (!strcmp(command, "key"))
        return SendKeyEvent(client, a, b);
    if (!strcmp(command, "scan"))
        return SendExtendedKeyEvent(client, 0, a, b);
    if (!strcmp(command, "pointer"))
        return SendPointerEvent(client, a, b, c);
    if (!strcmp(command, "full"))
        return receive_everything(client);
    return !strcmp(command, "poll") && receive(client);
}

int main(int argc, char **argv) {
    if (argc != 7)
        return 2;
    /* Whatever the server does, no test hangs for good. */
    const int patience_seconds = 300;
    alarm(patience_seconds);

    int bits = atoi(argv[4]);
    rfbClient *client = rfbGetClient(bits == 32 ? 8 : bits == 16 ? 5 : 2, 3, bits / 8);
    client->serverHost = strdup(argv[1]);
    client->serverPort = atoi(argv[2]);
    client->appData.encodingsString = argv[3];
    client->canHandleNewFBSize = TRUE;
    client->MallocFrameBuffer = resize;
    client->GotFrameBufferUpdate = count_pixels;
    client->GetPassword = get_password;
    client->GetCredential = get_credential;
    ca_file = argv[5];
    password = argv[6];
    if (!rfbInitClient(client, NULL, NULL))
        return 1;

    char line[80], command[16] = "";
    while (alarm(0), fgets(line, sizeof line, stdin)) {
        int a = 0, b = 0, c = 0;
        alarm(patience_seconds);
        sscanf(line, "%15s %d %d %d", command, &a, &b, &c);
        if (!obey(client, command, a, b, c))
            return 1;
        printf("%d %d\n", client->width, client->height);
        if (!strcmp(command, "poll") || !strcmp(command, "full"))
            print_pixels(client);
        fflush(stdout);
    }
    return 0;
}
