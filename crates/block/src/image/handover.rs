//! Passing an image on shared storage from one VM to another, which has it open already.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;

use super::open::open_tables;
use super::{Body, Image, file};
use crate::mapped::Access;
use crate::{IoError, OpenError, OpenErrorKind, OpenOptions, lock};

impl Image {
    /// Makes everything durable, unlocks the image and refuses writes from then on. No request may
    /// be in flight. After a failure the image is still held.
    pub fn release(&self) -> Result<(), IoError> {
        let _changing = self.0.changing.lock();
        if self.is_dormant() {
            return Ok(());
        }
        if let Body::Mapped(mapped) = &self.0.body {
            (mapped.close()).map_err(|cause| self.failure("release", cause))?;
        }
        self.flush()?;
        self.backing().map_or(Ok(()), Self::release)?;
        self.unlock()
            .map_err(|kind| self.failure("release", io::Error::other(kind)))?;
        self.0.dormant.store(true, Ordering::Release);
        Ok(())
    }

    /// Locks a dormant image, and forgets whatever another host may have made stale. No
    /// request may be in flight. After a failure the image is still dormant.
    pub fn acquire(&self) -> Result<(), OpenError> {
        let _changing = self.0.changing.lock();
        if !self.is_dormant() {
            return Ok(());
        }
        self.lock_and_reload().map_err(|kind| {
            _ = self.unlock();
            OpenError {
                path: self.0.path.clone(),
                kind,
            }
        })?;
        self.0.dormant.store(false, Ordering::Release);
        Ok(())
    }

    /// Whether another VM has the image locked for writing. Of a block device it can't be told, as
    /// its locks don't reach other hosts.
    pub fn has_another_writer(&self) -> Option<bool> {
        lock::has_another_writer(self.raw().file()).filter(|_| !self.raw().is_device())
    }

    fn lock_and_reload(&self) -> Result<(), OpenErrorKind> {
        let raw = self.raw();
        self.reopen_device(false)?;
        lock::claim(raw.file(), &self.0.options)?;
        raw.forget_cached_pages()?;
        raw.set_length(self.host().measure()?);
        if let Body::Mapped(mapped) = &self.0.body {
            let access = Access {
                writable: !self.is_read_only(),
                locked: true,
                hurried: true,
            };
            self.host().set_patches(Vec::new());
            mapped.reload(open_tables(self.format(), self.host(), access)?)?;
        }
        match self.backing() {
            Some(backing) => {
                (backing.acquire()).map_err(|error| error.kind.within("backing file", &error.path))
            }
            None => Ok(()),
        }
    }

    fn unlock(&self) -> Result<(), OpenErrorKind> {
        lock::release(self.raw().file());
        self.reopen_device(true)
    }

    /// The kernel's own claim on a block device is made by opening it, and ends when it is closed.
    fn reopen_device(&self, dormant: bool) -> Result<(), OpenErrorKind> {
        let raw = self.raw();
        if !raw.is_device() || !self.0.options.is_exclusive() {
            return Ok(());
        }
        let options = OpenOptions {
            dormant,
            ..self.0.options
        };
        let path = format!("/proc/self/fd/{}", raw.file().as_raw_fd());
        let reopened = file::open_file(path.as_ref(), true, &options)?;
        raw.match_caching(&reopened)?;
        Ok(lock::replace(raw.file(), &reopened)?)
    }
}
