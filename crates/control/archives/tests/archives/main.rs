//! The store and the cache with real parts. Needs `weed` (SeaweedFS) and `docker-registry` on the PATH.

#![allow(clippy::unwrap_used)]

mod fission;
mod images;
mod s3;
mod store;
mod urls;
mod world;
