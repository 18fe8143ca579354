//! `stent agent`.

use clap::Subcommand;
use stent::control::api::Interface;

use crate::control::{Question, Target};
use crate::failure::Failure;
use crate::status::row;

/// Ask things of the qemu-guest-agent in a guest
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    request: Request,
}

#[derive(Subcommand)]
enum Request {
    /// Show the agent's version, the guest's clock, and whether it is frozen
    Status(Question),
    /// List the guest's network interfaces and addresses
    Addresses(Question),
    /// Set the guest's clock to the host's
    SetClock(Target),
    /// Hold the guest's writes until `thaw`, for a snapshot of your storage's own
    Freeze(Target),
    /// Let the guest write again
    Thaw(Target),
    /// Have the agent power the guest off, without waiting for that
    Shutdown(Target),
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    match arguments.request {
        Request::Status(question) => {
            let agent = question.target.client()?.agent()?;
            let text = row("Version", &agent.version)
                + &row("Frozen", if agent.frozen { "yes" } else { "no" })
                + &row("Clock", agent.time.as_deref().unwrap_or("unknown"));
            question.answer(agent, &text)?;
        }
        Request::Addresses(question) => {
            let interfaces = question.target.client()?.interfaces()?;
            let text: String = interfaces.iter().map(describe).collect();
            question.answer(interfaces, &text)?;
        }
        Request::SetClock(target) => target.client()?.set_clock()?,
        Request::Freeze(target) => {
            let count = target.client()?.freeze()?.file_systems;
            tracing::info!("file systems frozen: {count}; `stent agent thaw` lets the guest write");
        }
        Request::Thaw(target) => {
            let count = target.client()?.thaw()?.file_systems;
            tracing::info!("file systems thawed: {count}");
        }
        Request::Shutdown(target) => target.client()?.agent_shutdown()?,
    }
    Ok(())
}

fn describe(interface: &Interface) -> String {
    let words = interface.mac.iter().chain(&interface.addresses);
    let words = Vec::from_iter(words.map(String::as_str));
    row(&interface.name, words.join(" "))
}
