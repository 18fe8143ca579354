//! Whether a VM still has the LUNs that it reserved.

use stent_block::{FencingError, OpenError, OpenErrorKind};

use super::Drives;
use crate::lifecycle::Loss;
use crate::{Error, ErrorKind};

impl Drives {
    pub fn check_reservations(&self) -> Result<(), Loss> {
        for (drive, image) in self.images() {
            let Err(error) = image.checkpoint_base().check_reservation() else {
                continue;
            };
            check_fenced(&error)?;
            if let OpenErrorKind::Fencing(lapse @ FencingError::Lapsed(_)) = error.kind {
                return Err(Loss::Lapsed {
                    serial: drive.unit.serial().into(),
                    cause: format!("{}: {lapse}", error.path.display()),
                });
            }
        }
        Ok(())
    }

    /// Whether a request that met a conflict can be tried again.
    pub fn recover_reservations(&self) -> Result<bool, Loss> {
        let mut can_retry = false;
        for image in self.written() {
            match image.recover_from_conflict() {
                Ok(has_recovered) => can_retry |= has_recovered,
                Err(error) => check_fenced(&error).map(|()| tracing::warn!("{error}"))?,
            }
        }
        Ok(can_retry)
    }
}

fn check_fenced(error: &OpenError) -> Result<(), Loss> {
    if !matches!(error.kind, OpenErrorKind::Fencing(FencingError::Fenced)) {
        return Ok(());
    }
    let message = format_args!(
        "the VM was fenced: another host has taken over {}, so this copy has ended. The guest is on \
         that host",
        error.path.display()
    );
    Err(Loss::Fenced(Error::new(ErrorKind::Busy, message)))
}
