//! What users do, tested alike on one machine and on the cluster that `MEITNER_TEST_KUBECONFIG` names.
//! Each instance is a pod there, so these tests start few.
#![allow(clippy::unwrap_used)]

mod calls;
mod changes;
mod faults;
mod languages;
mod packages;
mod timers;
mod walk_through;

/// A Python function that answers with this text.
fn answering(text: &str) -> String {
    format!("def main(): return {text:?}")
}
