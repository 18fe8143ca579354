//! `stent::image`.

use std::fs;
use std::ops::ControlFlow::{Break, Continue};
use std::process::Command;

use stent::image::{Format, NewImage, Sectors, Source, describe};
use stent::{Disk, ErrorKind, Sandbox, Size};
use stent_testkit::{names_in, output, require_program};

const MIB: u64 = 1 << 20;

fn filters() -> String {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    String::from_iter(status.lines().filter(|line| line.starts_with("Seccomp")))
}

#[test]
fn data_goes_through_every_format_and_the_caller_stays_unconfined() {
    let (directory, before) = (tempfile::tempdir().unwrap(), filters());
    let data = Vec::from_iter((0..5 * MIB).map(|at| (at % 251) as u8));
    let mut source = Source::new(directory.path().join("first.raw"));
    fs::write(&source.path, &data).unwrap();
    for format in [Format::Qcow2, Format::Vhdx, Format::Vhd, Format::Raw] {
        let mut new = NewImage::new(directory.path().join("a").with_extension(format.key()));
        new.sandbox = Sandbox::Strict;
        let mut last = None;
        let made = new.convert(&source, |now| {
            assert_eq!(filters(), before);
            last = Some((now.done, now.total));
            Continue(())
        });
        let mut made = made.unwrap();
        // A VHD's sectors are 512n, a new VHDX's 512e.
        let to_set = made.sectors_to_set.take().map(Sectors::key);
        match format {
            Format::Vhd => assert_eq!(to_set, Some("512e")),
            Format::Raw => assert_eq!(to_set, Some("512n")),
            _ => assert_eq!(to_set, None),
        }
        assert_eq!(last, Some((5 * MIB, 5 * MIB)));
        assert_eq!((made.format, made.size), (format, 5 * MIB));
        assert_eq!(describe(&new.path, None, Sandbox::Off), Ok(made));
        source = Source::new(new.path);
    }
    assert!(fs::read(&source.path).unwrap() == data);
    assert_eq!(filters(), before);
}

#[test]
fn a_stream_is_inflated_under_the_sandbox() {
    if require_program("qemu-img", "qemu-utils").is_none() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let data = Vec::from_iter((0..5 * MIB).map(|at| (at % 251) as u8));
    fs::write(directory.path().join("a.raw"), &data).unwrap();
    let pack = "convert -O vmdk -o subformat=streamOptimized a.raw a.vmdk".split(' ');
    output(Command::new("qemu-img").args(pack).current_dir(&directory));
    let [source, copy] = ["a.vmdk", "b.raw"].map(|name| directory.path().join(name));
    let rights = stent_sandbox::Rights {
        writable: &[directory.path()],
        ..Default::default()
    };
    let convert = || {
        let stream = stent_block::Stream {
            reader: &mut fs::File::open(&source).unwrap(),
            path: &source,
            format: None,
            max_size: 5 * MIB,
        };
        Ok(stent_block::NewImage::default().convert_stream(stream, &copy, |_| Continue(())))
    };
    stent_vmm::confined(Sandbox::Strict, rights, convert)
        .unwrap()
        .unwrap();
    assert!(fs::read(copy).unwrap() == data);
}

#[test]
fn an_overlay_has_its_backing_files_size_and_is_followed_only_if_trusted() {
    let directory = tempfile::tempdir().unwrap();
    let new = |name| NewImage::new(directory.path().join(name));
    new("base.vhdx").create(Size::from_bytes(MIB)).unwrap();
    let made = new("over.qcow2").overlay("base.vhdx", None, None).unwrap();
    let backing = made.backing.unwrap();
    assert_eq!((made.size, backing.format), (MIB, Some(Format::Vhdx)));

    let mut source = Source::new(new("over.qcow2").path);
    let refused = new("copy.raw").convert(&source, |_| Continue(()));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Config);
    source.backing = true;
    new("copy.raw").convert(&source, |_| Continue(())).unwrap();

    let (disk, size) = (Disk::new(new("copy.raw").path), Size::from_bytes(2 * MIB));
    assert_eq!(disk.grow_confined(Some(size), Sandbox::Strict), Ok(size));
}

#[test]
fn a_copy_that_is_called_off_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let source = Source::new(directory.path().join("source.raw"));
    fs::write(&source.path, vec![1; 32 << 20]).unwrap();
    let mut new = NewImage::new(directory.path().join("old.qcow2"));
    fs::write(&new.path, "old").unwrap();
    (new.force, new.sandbox) = (true, Sandbox::Strict);
    let error = new.convert(&source, |_| Break(())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_eq!(names_in(directory.path()), ["old.qcow2", "source.raw"]);
    assert_eq!(fs::read(&new.path).unwrap(), b"old");
}
