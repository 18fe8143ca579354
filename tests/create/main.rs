//! `stent create`, on media that other people's tools make, and judged by their readers.

mod added_files;
mod adopt;
mod answers;
mod confinement;
mod firmware;
mod host;
mod media;
mod ready;
mod refusals;
mod scene;
mod settings;
mod setup_disc;
