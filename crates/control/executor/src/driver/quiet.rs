//! Holding back a Function's status just after its Package was edited.
//!
//! Fission's CLI reads a Function, edits its Package, and then writes the Function with the Package's new
//! version. It does not retry, so a status written in between would fail the command.

use std::{collections::HashSet, time::Duration};

use meitner_resources::{Function, Package};
use tokio::time::Instant;

use super::Driver;
use crate::catalog::Shelf;

const LONGEST: Duration = Duration::from_secs(3);

pub struct Quiet {
    package_version: u64,
    until: Instant,
}

impl Quiet {
    /// A Function that names no version is not kept by such a client.
    pub fn holds(&self, function: &Function, now: Instant) -> bool {
        let named = function.spec.package.package_ref.resource_version.parse::<u64>();
        now < self.until && named.is_ok_and(|named| named < self.package_version)
    }
}

/// Whether a client made the change; a build writes only the status, and the deployment of a source.
fn is_edit(old: &Package, new: &Package) -> bool {
    let (old, new) = (&old.spec, &new.spec);
    let is_build = !new.deployment.is_empty()
        && !new.source.is_empty()
        && (&old.source, &old.build_command, &old.environment)
            == (&new.source, &new.build_command, &new.environment);
    old != new && !is_build
}

impl Driver {
    pub(super) fn keep_quiet(&mut self, before: &Shelf<Package>, changed: &HashSet<String>) {
        let now = Instant::now();
        let mut topics = Vec::new();
        for tracked in self.functions.values_mut().filter(|it| changed.contains(it.object.package_name())) {
            let name = tracked.object.package_name();
            if let (Some(Ok(old)), Some(Ok(new))) = (before.get(name), self.catalog.packages.get(name))
                && is_edit(old, new)
                && let Some(package_version) =
                    new.metadata.resource_version.as_ref().and_then(|it| it.parse().ok())
            {
                tracked.quiet = Some(Quiet { package_version, until: now + LONGEST });
                topics.push(tracked.topic());
            }
        }
        if !topics.is_empty() {
            self.chore(tokio::time::sleep_until(now + LONGEST), |driver, ()| {
                topics.into_iter().for_each(|topic| driver.inbox.raise(topic));
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use meitner_resources::Archive;

    use super::*;

    #[test]
    fn the_status_waits_for_the_client_but_not_for_ever() {
        let now = Instant::now();
        let quiet = Quiet { package_version: 10, until: now + LONGEST };
        let naming = |version: &str| {
            let mut function = Function::default();
            function.spec.package.package_ref.resource_version = version.to_owned();
            function
        };
        assert!(quiet.holds(&naming("9"), now));
        assert!(!quiet.holds(&naming("9"), now + LONGEST));
        assert!(!quiet.holds(&naming("10"), now));
        assert!(!quiet.holds(&naming(""), now));
    }

    #[test]
    fn a_build_is_no_edit() {
        let package = |urls: [&str; 2]| {
            let mut package = Package::default();
            let archive =
                |url: &str| if url.is_empty() { Archive::default() } else { Archive::from_url(url, "") };
            [package.spec.source, package.spec.deployment] = urls.map(archive);
            package
        };
        for (old, new, expected) in [
            (["a", ""], ["a", "built"], false),
            (["a", "built"], ["a", "built"], false),
            (["a", "built"], ["b", "built"], true),
            (["a", "built"], ["a", ""], true),
            (["", "one"], ["", "two"], true),
        ] {
            assert_eq!(is_edit(&package(old), &package(new)), expected, "{old:?} to {new:?}");
        }
    }
}
