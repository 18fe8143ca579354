//! The `display` and `vnc` settings.

use std::path::PathBuf;
use std::str::FromStr;

use stent_devices::display::{HEIGHTS, WIDTHS};
use stent_vnc::Address;

use super::value::scalars;
use crate::Error;

/// A VM's screen. It parses from `none`, or from the size that its monitor asks for, as in
/// `1920x1080`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", _0.map_or("none".into(), |(width, height)| format!("{width}x{height}")))]
pub struct Display(pub(crate) Option<(u16, u16)>);

impl FromStr for Display {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        let size = text
            .split_once(['x', 'X', '×'])
            .and_then(|(width, height)| {
                Some((width.trim().parse().ok()?, height.trim().parse().ok()?))
            });
        match size.filter(|(width, height)| WIDTHS.contains(width) && HEIGHTS.contains(height)) {
            Some(size) => Ok(Self(Some(size))),
            None => Err(Error::config(format_args!(
                "`{text}` is not a screen size; give `none`, or from {}x{} to {}x{}",
                WIDTHS.start(),
                HEIGHTS.start(),
                WIDTHS.end(),
                HEIGHTS.end()
            ))),
        }
    }
}

/// Where the VNC server listens. It parses from `none`, `unix:PATH`, a display such as `:1`, a port,
/// or `ADDRESS:PORT`. An address that other hosts can reach needs TLS and a password.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", _0.as_ref().map_or("none".into(), Address::to_string))]
pub struct Vnc(pub(crate) Option<Address>);

scalars!(Vnc {
    fn path(&mut self) -> Option<&mut PathBuf> {
        match &mut self.0 {
            Some(Address::Unix(path)) => Some(path),
            _ => None,
        }
    }
});

impl FromStr for Vnc {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().eq_ignore_ascii_case("none") {
            true => Ok(Self(None)),
            false => Ok(Self(Some(text.parse().map_err(Error::config)?))),
        }
    }
}
