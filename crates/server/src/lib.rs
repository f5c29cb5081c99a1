//! `meitner serve`: puts the parts together, and adds the control API and the admin listener.

mod admin;
pub mod backup;
mod call_reports;
mod control;
mod disk;
mod logging;
mod metrics;
mod options;
mod peers;
mod seams;
mod serve;
mod traces;

pub use options::{Locations, Options};
pub use seams::cluster::uninstall;
pub use serve::{Listening, serve};
