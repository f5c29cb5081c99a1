//! `objects` and `watches` are the contract: they run against the local API server, or against the real API
//! server whose kubeconfig `MEITNER_TEST_KUBECONFIG` names. The other modules are about the local API server alone.
#![allow(clippy::unwrap_used)]

mod access;
mod credentials;
mod durability;
mod kubectl;
mod limits;
mod objects;
mod support;
mod watches;
