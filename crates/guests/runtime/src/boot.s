.set CODE32, 0x08
.set CODE64, 0x10
.set DATA, 0x18
.set USER_DATA, 0x2b
.set USER_CODE, 0x33
.set TSS, 0x38
.set TSS_SIZE, 104
.set PORT_BITMAP_SIZE, 8192 + 1
.set USER_RFLAGS, 0x2               # interrupts off
.set USER_PAGE, 0x67                # present, writable, user, accessed, dirty
.set USER_TABLE, 0x27
.set LARGE, 0x80
.set MSR_EFER, 0xc0000080

.pushsection .note.pvh, "a", @note
.balign 4
    .long 4, 8, 18                  # name size, value size, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_start
.popsection

.pushsection .text.boot, "ax"
.code32
.global pvh_start
pvh_start:
    mov $boot_cpu_area, %ebp
    mov ${boot_cpu_main}, %esi

# Takes the CPU's area in EBP, a Rust function in ESI and its argument in EBX.
enter_long_mode:
    lgdt gdt_pointer
    mov $0x620, %eax                # PAE, OSFXSR, OSXMMEXCPT
    mov %eax, %cr4
    mov $page_map, %eax
    mov %eax, %cr3
    mov $MSR_EFER, %ecx
    mov $0x100, %eax                # LME
    xor %edx, %edx
    wrmsr
    mov $0x80010033, %eax           # PG, WP, NE, ET, MP, PE
    mov %eax, %cr0
    ljmp $CODE64, $1f
.code64
1:  mov $DATA, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov %ebp, %ebp                  # the high halves are undefined after the switch
    mov %esi, %esi
    mov %ebx, %edi

    # The zeroed area holds the TSS, a bitmap that opens every port (a page-table KVM loses IOPL),
    # the stack for exceptions and the stack for Rust. CPUs start one at a time and cache the TSS
    # descriptor, so they can share its slot.
    lea 16384(%rbp), %rsp
    mov %rsp, 4(%rbp)
    movw $TSS_SIZE, 102(%rbp)
    mov %ebp, %eax
    movw $(TSS_SIZE + PORT_BITMAP_SIZE - 1), gdt + TSS
    mov %ax, gdt + TSS + 2
    shr $16, %eax
    mov %al, gdt + TSS + 4
    movb $0x89, gdt + TSS + 5
    shr $8, %eax
    mov %al, gdt + TSS + 7
    mov $TSS, %eax
    ltr %ax
    lidt idt_pointer

    lea ({cpu_area_size} - 8)(%rbp), %rax

# Jumps to RSI in ring 3, on the stack in RAX.
.global enter_ring3
enter_ring3:
    push $USER_DATA
    push %rax
    push $USER_RFLAGS
    push $USER_CODE
    push %rsi
    iretq

# Copied to a page below 1 MiB, where a start-up IPI can point.
.code16
.global trampoline, trampoline_end
trampoline:
    lgdtl %cs:(gdt_pointer - trampoline)
    mov $0x11, %eax                 # ET, PE
    mov %eax, %cr0
    ljmpl $CODE32, $1f
gdt_pointer:
    .word gdt_end - gdt - 1
    .long gdt
trampoline_end:
.code32
1:  mov $DATA, %eax
    mov %eax, %ds
    mov {starting_cpu_area}, %ebp
    mov ${other_cpu_main}, %esi
    jmp enter_long_mode
.code64
.popsection

.pushsection .data.boot, "aw"
# The first 4 GiB, one to one, in 2 MiB pages.
.balign 4096
.global page_map
page_map:
    .quad 1f + USER_TABLE
    .fill 511, 8
1:  .irp gigabyte, 0, 1, 2, 3
    .quad 2f + \gigabyte * 4096 + USER_TABLE
    .endr
    .fill 508, 8
2:  .set page, 0
    .rept 2048
    .quad page << 21 | LARGE | USER_PAGE
    .set page, page + 1
    .endr

boot_cpu_area:
    .fill {cpu_area_size}

.global idt
idt:
    .fill 4096
idt_pointer:
    .word 4095
    .quad idt

.balign 8
gdt:
    .quad 0
    .quad 0x00cf9b000000ffff        # CODE32
    .quad 0x00af9b000000ffff        # CODE64
    .quad 0x00cf93000000ffff        # DATA
    .quad 0
    .quad 0x00cff3000000ffff        # USER_DATA
    .quad 0x00affb000000ffff        # USER_CODE
    .quad 0, 0                      # TSS
gdt_end:
.popsection
