//! `stent pause`, `resume`, `reset` and `nmi`.

use clap::Subcommand;

use crate::control::Target;
use crate::failure::Failure;

#[derive(Subcommand)]
pub enum Button {
    /// Stop a guest's processors and I/O until `resume`
    Pause(Target),
    /// Let a paused guest run again, and retry any disk request that the host failed
    Resume(Target),
    /// Reset a VM without warning its guest. What that has not written is lost
    Reset(Target),
    /// Raise a non-maskable interrupt, on which Windows crashes and writes a dump
    Nmi(Target),
}

pub fn run(button: Button) -> Result<(), Failure> {
    Ok(match button {
        Button::Pause(target) => target.client()?.pause(),
        Button::Resume(target) => target.client()?.resume(),
        Button::Reset(target) => target.client()?.reset(),
        Button::Nmi(target) => target.client()?.nmi(),
    }?)
}
