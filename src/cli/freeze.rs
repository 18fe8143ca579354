//! The values of `--freeze`.

use stent::control::api;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Freeze {
    /// If it can
    Auto,
    /// Or else fail
    Required,
    /// Don't ask the guest
    Off,
}

impl From<Freeze> for api::Freeze {
    fn from(freeze: Freeze) -> Self {
        match freeze {
            Freeze::Auto => Self::Auto,
            Freeze::Required => Self::Required,
            Freeze::Off => Self::Off,
        }
    }
}
