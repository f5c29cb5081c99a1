//! Holds back a Function's status just after its Package was edited.
//!
//! Fission's CLI reads a Function, edits its Package, and then writes the Function with the Package's new
//! version. It does not retry, so a status written in between would fail the command.

use std::time::Duration;

use meitner_resources::{Function, Package};
use tokio::time::Instant;

const LONGEST: Duration = Duration::from_secs(3);

pub struct StatusHold {
    package_version: u64,
    pub until: Instant,
}

impl StatusHold {
    pub fn after(old: &Package, new: &Package, now: Instant) -> Option<Self> {
        let package_version = new.metadata.resource_version.as_ref()?.parse().ok()?;
        is_edit(old, new).then_some(Self { package_version, until: now + LONGEST })
    }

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

#[cfg(test)]
mod tests {
    use meitner_resources::Archive;

    use super::*;

    #[test]
    fn the_status_waits_for_the_client_but_not_for_ever() {
        let now = Instant::now();
        let hold = StatusHold { package_version: 10, until: now + LONGEST };
        let naming = |version: &str| {
            let mut function = Function::default();
            function.spec.package.package_ref.resource_version = version.to_owned();
            function
        };
        assert!(hold.holds(&naming("9"), now));
        assert!(!hold.holds(&naming("9"), now + LONGEST));
        assert!(!hold.holds(&naming("10"), now));
        assert!(!hold.holds(&naming(""), now));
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
