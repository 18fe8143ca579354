//! Which requests go straight to io_uring.

use super::Specimen;
use crate::{Format, Operation};

const READ: Operation = Operation::Read { offset: 4096 };

fn write(fua: bool) -> Operation {
    Operation::Write { offset: 4096, fua }
}

#[test]
fn allocated_clusters_of_every_format_take_the_straight_path() {
    for (format, arguments) in [
        (Format::Qcow2, "qcow2"),
        (Format::Vhdx, "vhdx"),
        (Format::Vhd, "vpc"),
    ] {
        let script = format!("qemu-img create -f {arguments} image 8M");
        let Some(specimen) = Specimen::new(format, &script) else {
            return;
        };
        let copy = specimen.copy();
        let (image, length) = (copy.open(false).unwrap(), 1 << 20);
        assert!(image.route(&write(false), length).is_none());
        image.write_at(4096, &vec![7; length as usize]).unwrap();
        assert!(image.route(&write(false), length).is_some(), "{format}");
        assert!(image.route(&write(true), length).is_none(), "{format}");
        image.flush().unwrap();
        assert!(image.route(&write(true), length).is_some(), "{format}");
        drop(image);

        // One slow request of each kind, and then none.
        let image = copy.open(false).unwrap();
        image.read_at(0, &mut [0; 512]).unwrap();
        let route = image.route(&READ, length).unwrap();
        let mut found = vec![0; length as usize];
        route.file.read_bytes(route.offset, &mut found).unwrap();
        assert!(found == vec![7; length as usize]);
        assert!(route.offset.is_multiple_of(4096), "{format}");
        image.write_at(0, &[1; 512]).unwrap();
        assert!(image.route(&write(true), length).is_some(), "{format}");
    }
}

#[test]
fn a_backing_file_is_read_straight_but_never_written() {
    let script = "qemu-img create -f qcow2 base 1M; qemu-io -c 'write -P 9 0 1M' base
        qemu-img create -f qcow2 -b $PWD/base -F qcow2 image";
    let Some(specimen) = Specimen::new(Format::Qcow2, script) else {
        return;
    };
    let copy = specimen.copy();
    let image = copy.open(false).unwrap();
    image.read_at(0, &mut [0; 512]).unwrap();
    image.write_at(1 << 19, &[1; 512]).unwrap();
    let route = image.route(&READ, 4096).unwrap();
    assert!(std::ptr::eq(route.file, image.backing().unwrap().raw()));
    assert!(image.route(&write(false), 4096).is_none());
    assert!(image.route(&READ, 1 << 19).is_none());
}
