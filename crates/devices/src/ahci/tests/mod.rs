mod commands;
mod controller;
mod driver;
mod properties;
mod service;
