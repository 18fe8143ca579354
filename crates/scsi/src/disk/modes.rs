//! A disk's mode pages (SBC-3, 6.5). Only the write cache can be changed.

use std::io::Read;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::{Disk, FLUSH};
use crate::mode::{Modes, Values, blank_page};
use crate::{Action, Cdb, Outcome};

const ERROR_RECOVERY: u8 = 0x01;
const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;
const INFORMATIONAL_EXCEPTIONS: u8 = 0x1c;

const WRITE_PROTECTED: u8 = 0x80;
const SUPPORTS_FUA: u8 = 0x10;
const WRITE_CACHE_ENABLED: u8 = 0x04;
const UNRESTRICTED_REORDERING: u8 = 0x10;
const UNLIMITED_BUSY_TIMEOUT: [u8; 2] = [0xff; 2];
const EXCEPTIONS_DISABLED: u8 = 0x08;

/// What MODE SELECT can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, SmartDefault)]
pub(crate) struct Settings {
    #[default = true]
    pub write_cache: bool,
}

pub(super) struct DiskModes<'a>(pub &'a Disk, pub Settings);

impl Modes for DiskModes<'_> {
    fn device_flags(&self) -> u8 {
        SUPPORTS_FUA | if self.0.read_only { WRITE_PROTECTED } else { 0 }
    }

    fn geometry(&self) -> Option<(u64, u64)> {
        Some((self.0.blocks, self.0.block_size))
    }

    fn pages(&self, values: Values) -> Vec<Vec<u8>> {
        let mut caching = blank_page(CACHING, 20);
        let mut control = blank_page(CONTROL, 12);
        let mut exceptions = blank_page(INFORMATIONAL_EXCEPTIONS, 12);
        if values != Values::Current || self.1.write_cache {
            caching[2] = WRITE_CACHE_ENABLED;
        }
        if values != Values::Changeable {
            control[3] = UNRESTRICTED_REORDERING;
            control[8..10].copy_from_slice(&UNLIMITED_BUSY_TIMEOUT);
            exceptions[2] = EXCEPTIONS_DISABLED;
        }
        vec![blank_page(ERROR_RECOVERY, 12), caching, control, exceptions]
    }
}

impl Disk {
    pub(super) fn mode_select(
        &self,
        settings: &mut Settings,
        cdb: &Cdb,
        data_out: &mut dyn Read,
    ) -> Outcome {
        let pages = DiskModes(self, *settings).selected_pages(cdb, data_out)?;
        let Some(caching) = pages.iter().rfind(|page| page[0] == CACHING) else {
            return Ok(Action::DONE);
        };
        settings.write_cache = caching[2] & WRITE_CACHE_ENABLED != 0;
        // With the cache off the initiator sends no more flushes, so empty it now.
        Ok(if settings.write_cache {
            Action::DONE
        } else {
            FLUSH
        })
    }
}
