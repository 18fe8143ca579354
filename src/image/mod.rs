//! Making, describing and converting disk images, as `stent disk` does.
//!
//! An image may come from anyone, so each call takes a [`Sandbox`]. Under one, the image is read on
//! a thread that can start no program, reach no network, and write only in the new image's
//! directory. Your own thread stays as it is. The remedy in an error names the command's flags.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use stent::Sandbox;
//! use stent::image::{self, Format, NewImage, Source};
//!
//! # let directory = tempfile::tempdir()?;
//! # std::env::set_current_dir(&directory)?;
//! NewImage::new("old.vhdx").create("80G".parse()?)?;
//!
//! let mut copy = NewImage::new("new.qcow2");
//! copy.sandbox = Sandbox::On;
//! copy.convert(&Source::new("old.vhdx"), |now| {
//!     println!("{} of {} bytes", now.done, now.total);
//!     ControlFlow::Continue(())
//! })?;
//!
//! let found = image::describe("new.qcow2", None, Sandbox::On)?;
//! assert_eq!((found.format, found.size), (Format::Qcow2, 80 << 30));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod make;

use std::path::Path;

use stent_block::{OpenError, OpenErrorKind};

use crate::{Error, ErrorKind, Sandbox};
pub(crate) use make::cannot_make;
pub use make::{NewImage, Source};
pub use stent_block::{BackingFile, Description, Format, Sectors, UnknownFormat};

/// Checks an image and describes it, even while a VM has it.
///
/// Without a `format`, the contents choose one unless the name says raw. That is safe, as nothing is
/// changed, and no file is opened but the parts and the snapshot's parents that lie beside it.
pub fn describe(
    path: impl AsRef<Path>,
    format: Option<Format>,
    sandbox: Sandbox,
) -> Result<Description, Error> {
    let mut source = Source::new(path.as_ref());
    source.format = format;
    source.describe(sandbox)
}

/// The remedies in `error` are a disk's keys. Here the format of the file has `flag`.
fn cannot_open(error: OpenError, flag: &str) -> Error {
    use Format::{Qcow2, Raw, Vhd, Vhdx, Vmdk};
    let kind = match &error.kind {
        kind if kind.is_busy() => ErrorKind::Busy,
        OpenErrorKind::Other(_) => ErrorKind::Host,
        _ => ErrorKind::Config,
    };
    let mut message = error.to_string().replace("`backing=true`", "`--backing`");
    for key in [Raw, Qcow2, Vhdx, Vhd, Vmdk].map(Format::key) {
        message = message.replace(&format!("`format={key}`"), &format!("`{flag} {key}`"));
    }
    for no_remedy in [", add `readonly=true`", ", or add `readonly=true`"] {
        message = message.replace(no_remedy, "");
    }
    Error::new(kind, message)
}
