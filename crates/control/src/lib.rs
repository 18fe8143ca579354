//! Controlling a VM from outside its process: HTTP and JSON on a Unix socket in its directory, and
//! a record there that outlasts it. `docs/api.md` promises the routes and the fields.

#[warn(missing_docs)]
pub mod api;
mod client;
mod http;
pub mod metrics;
pub mod record;
mod routes;
mod server;
mod socket;
mod subject;

pub use client::{Client, ClientError};
pub use http::MAX_CLIENTS;
#[doc(hidden)]
pub use http::Request as HttpRequest;
pub use routes::Events;
pub use server::Control;
pub use socket::NAME as SOCKET_NAME;
