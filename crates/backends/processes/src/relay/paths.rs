//! The paths that each package manager reads below an index's URL.
//!
//! Registries keep accounts and tokens there too, such as npm's `-/whoami` and Artifactory's `auth/SCOPE`.

use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use regex::Regex;

use super::settings::Role;

/// What a build expects at a URL. A redirect does not change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// A list of packages' files. It is passed on only if it reads as one.
    Page,
    File,
}

static PATHS: LazyLock<[(Role, Content, Regex); 5]> = LazyLock::new(|| {
    let name = r"[A-Za-z0-9][A-Za-z0-9._~!*'()+-]*";
    // Within a scope, a name may start with more than a letter or a digit.
    let package = format!(r"(?:{name}|@{name}/[._-]?{name})");
    let part = r"[A-Za-z0-9_~!+-][A-Za-z0-9._~!+-]*";
    // A module's path starts with a host name. Its version may be a branch's name.
    let module = format!(r"{part}\.{part}(?:/{part})*");
    let checksums = format!(r"(?:supported|latest|lookup/{module}@{part}|tile(?:/[0-9a-z][0-9a-z.]*)+)");
    [
        (Role::PipIndex, Content::Page, format!("(?:/{name})?/?")),
        (Role::NpmIndex, Content::Page, format!("/{package}")),
        (Role::NpmIndex, Content::File, format!(r"/{package}/-/(?:@{name}/)?[._-]?{name}\.tgz")),
        (Role::GoIndex, Content::File, format!(r"/{module}/@(?:latest|v/list|v/{part}\.(?:info|mod|zip))")),
        (Role::GoIndex, Content::File, format!("(?:/sumdb/{module})?/{checksums}")),
    ]
    .map(|(role, content, path)| (role, content, Regex::new(&format!("^{path}$")).expect("it is valid")))
});

/// `None` if no package manager needs this path. No segment of one that passes leads up, however it is decoded.
pub fn content_at(role: Role, path: &str) -> Option<Content> {
    let path = percent_decode_str(path).decode_utf8().ok()?;
    PATHS
        .iter()
        .find(|(own, _, pattern)| *own == role && pattern.is_match(&path))
        .map(|(_, content, _)| *content)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_paths_of_each_protocol_pass() {
        let go = "/x.y/!z/v2/@v/v2.0.0+incompatible.zip /x.y/@v/list /x.y/z/@latest /x.y/z/@v/main.info /latest \
                  /sumdb/sum.golang.org/supported /sumdb/s.org/lookup/x.y/z@v1.0.0 /tile/8/0/x001/234.p/5";
        let tarballs = "/b/-/b-1.0.0+x.tgz /@a/b/-/b-1.tgz /@a%2fb/-/@a/b-1.tgz";
        for (role, content, paths) in [
            (Role::PipIndex, Content::Page, " / /six /zope.interface/"),
            (Role::NpmIndex, Content::Page, "/JSONStream /@a%2fb /%40a/_b"),
            (Role::NpmIndex, Content::File, tarballs),
            (Role::GoIndex, Content::File, go),
        ] {
            for path in paths.split(' ') {
                assert_eq!(content_at(role, path), Some(content), "{path}");
            }
        }
        let others = "x /.. /%2e%2e/ /..%2fx /%252e%252e/ /..;/ /a%5c.. /a%0a /a%3fb /-/whoami //./%2d/x /auth/team \
                      /auth%2fteam /_session /@a/.. /a/-/../b.tgz /api/v1/keys.zip /auth/@v/list /x.y/../@latest \
                      /x.y/@v/../a.zip /tile/../keys /+login";
        for role in [Role::PipIndex, Role::NpmIndex, Role::GoIndex] {
            for path in others.split(' ') {
                assert_eq!(content_at(role, path), None, "{path}");
            }
        }
    }
}
