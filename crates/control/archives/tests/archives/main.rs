//! The store and the cache with real parts. Needs `weed` (SeaweedFS) and `docker-registry` on the PATH.

#![allow(clippy::unwrap_used)]

mod fission;
mod images;
mod orphans;
mod retention;
mod s3;
mod shares;
mod store;
mod unscoped;
mod urls;
mod world;
