//! `stent import`, of disks that qemu-img makes and archives that tar packs.

mod archives;
mod definitions;
mod saved_by_people;
mod scene;
mod state;
mod untrusted;
