use std::sync::atomic::Ordering::SeqCst;

use super::*;

const THROTTLE: Duration = Duration::from_micros(256);

#[test]
fn the_nvm_has_the_address_and_its_checksum() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig);
    let word = |index: u32| {
        driver.write(EERD, index << 2 | 1);
        (driver.read(EERD) >> 16) as u16
    };
    assert_eq!([0, 1, 2].map(word), [0x5452, 0x1200, 0x5634]);
    assert_eq!((0..64).map(word).fold(0, u16::wrapping_add), 0xBABA);
    driver.write(EEWR, 0x7777_0000 | 2 << 2 | 1);
    driver.write(CTRL, ctrl::RESET);
    assert_eq!(driver.read(RA + 4), ADDRESS_VALID | 0x7777);
}

#[test]
fn a_negotiation_takes_the_link_down_and_ends_in_an_interrupt() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig);
    driver.write(IMS, cause::LINK);
    driver.write(MDIC, 0x0420_1340);
    let link = || {
        driver.write(MDIC, 0x0821_0000);
        (
            driver.read(STATUS) & status::LINK_UP,
            driver.read(MDIC) & 0x24,
            rig.level(GSI),
        )
    };
    assert_eq!(link(), (0, 0, false));
    rig.clock.advance(Duration::from_millis(500));
    assert_eq!(link(), (status::LINK_UP, 0x24, true));
    assert!(rig.clock.is_idle());
}

#[test]
fn the_pin_follows_the_mask_and_a_read_may_mask_it() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig);
    driver.write(ICS, cause::LINK);
    for (offset, level) in [
        (IMS, true),
        (IMC, false),
        (IMS, true),
        (ICR, false),
        (ICS, true),
    ] {
        driver.write(offset, cause::LINK);
        assert_eq!(rig.level(GSI), level, "{offset:#x}");
    }
    driver.write(IAM, u32::MAX);
    driver.write(CTRL_EXT, ctrl_ext::MASK_ON_ACKNOWLEDGE);
    assert_eq!(driver.read(ICR), cause::ASSERTED | cause::LINK);
    assert_eq!(
        (rig.level(GSI), driver.read(IMS), driver.read(ICR)),
        (false, 0, 0)
    );
}

#[test]
fn msi_takes_over_from_the_pin_and_is_throttled() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig);
    driver.write(IMS, cause::ALL);
    driver.write(ICS, cause::LINK);
    driver.write(ITR, 1000);
    let capability = driver.pci.capability(5);
    driver.pci.write_config(capability + 12, 2, 7);
    driver.pci.write_config(capability + 2, 2, 1);
    assert_eq!((rig.level(GSI), rig.take_messages()), (false, vec![7]));
    assert!(rig.clock.is_idle(), "nothing waits");
    driver.read(ICR);
    driver.write(ICS, cause::RX_WRITTEN);
    driver.write(ICS, cause::TX_WRITTEN);
    rig.clock.advance(THROTTLE / 2);
    assert_eq!(rig.take_messages(), [0; 0]);
    rig.clock.advance(THROTTLE / 2);
    assert_eq!(rig.take_messages(), [7]);
    assert!(rig.clock.is_idle());
}

#[test]
fn each_cause_has_its_vector_and_clears_and_masks_itself() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    let next = || {
        let mut messages = Vec::new();
        wait_until(|| {
            messages = rig.take_messages();
            !messages.is_empty()
        });
        messages
    };
    driver.pci.enable_msix();
    driver.write(IVAR, 0x8_9ABC);
    driver.write(EIAC, 0xF << 20);
    driver.write(IAM, cause::OTHER);
    driver.write(CTRL_EXT, ctrl_ext::MASK_ON_MESSAGE);
    driver.write(IMS, 0x1F << 20);
    driver.write(EITR + 4, 1000);
    driver.offer(0);
    driver.peer.send(&frame_to(MAC.0, 60));
    assert_eq!(next(), [4]);
    driver.push_data(TX[1], &frame_to(MAC.0, 60), LAST);
    assert_eq!(next(), [1]);
    driver.write(ICS, cause::LINK);
    assert_eq!(next(), [0]);
    assert_eq!(driver.read(IMS), 0x6 << 20);
    assert_eq!(
        driver.read(ICR) & !cause::TX_EMPTY,
        cause::ASSERTED | cause::OTHER | cause::LINK
    );

    driver.write(ICS, cause::TX_QUEUE << 1);
    driver.write(IMS, 0x1F << 20);
    assert_eq!(rig.take_messages(), [0; 0]);
    rig.clock.advance(THROTTLE);
    assert_eq!((rig.take_messages(), driver.read(ICS)), (vec![1], 0));
}

#[test]
fn a_read_of_the_causes_does_not_cancel_a_throttled_vector() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig);
    driver.pci.enable_msix();
    for (offset, value) in [(IVAR, 0xA), (EITR + 8, 1000), (IMS, cause::RX_QUEUE)] {
        driver.write(offset, value);
    }
    for messages in [1, 0] {
        driver.write(ICS, cause::RX_QUEUE);
        driver.read(ICR);
        assert_eq!(rig.take_messages().len(), messages);
    }
    rig.clock.advance(THROTTLE);
    assert_eq!(rig.take_messages(), [2]);
    assert!(rig.clock.is_idle());
}

#[test]
fn what_a_drivers_watchdog_does_leaves_the_thread_asleep() {
    const DELAYS: [u32; 2] = [0x2820, 0x3820];
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    let card = &driver.device.card;
    // The thread can't get past this, and clears the flag at most once before it.
    let _turn = card.turn.lock();
    for _ in 0..3 {
        card.has_news.store(false, SeqCst);
        DELAYS.into_iter().for_each(|it| driver.write(it, 1 << 31));
        driver.write(MDIC, 0x0821_0000);
        driver.write(ICS, cause::RX_LOW);
        assert!(!card.has_news.load(SeqCst));
    }
}
