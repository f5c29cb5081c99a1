//! The bounded HTTP/1 listener behind every port.
//!
//! ```text
//! let listener = meitner_listener::bind(address, "the public port (--listen)")?;
//! listener.serve(|peer| service_fn(move |request| handle(peer, request)), stop.cancelled()).await;
//! ```
//!
//! A tower service such as an axum `Router` is served with `|_| TowerToHyperService::new(router.clone())`.
//!
//! A request costs no timer, box or shared lock: each connection notes what it waits for in a few
//! atomics, and the listener sweeps them all on one tick.

mod activity;
mod connection;
mod exchange;
mod framing;
mod limits;
mod listener;
mod transport;

pub use exchange::RequestBody;
pub use hyper_util::service::TowerToHyperService;
pub use limits::Limits;
pub use listener::{BindError, Listener, bind};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
