//! The control socket and the commands that use it, on the real binary and the test guest.

mod backup;
mod balloon;
mod certificates;
mod drives;
mod dump;
mod events;
mod harness;
mod http;
mod incoming;
mod jobs;
mod keys;
mod many_vms;
mod metrics;
mod openapi;
mod orchestrator;
mod private;
mod report;
mod save;
mod screenshot;
mod slow;
mod socket;
mod status;
mod stop;
mod systemd;
mod text;
