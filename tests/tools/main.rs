//! The library's calls that need no running VM.

mod cpu;
mod create;
mod doctor;
mod image;
