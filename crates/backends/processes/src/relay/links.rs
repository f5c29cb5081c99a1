//! Which of an index's URLs a build may read, and the links that lead to them.
//!
//! The credentials may open much else on the index's host. So a build gets the protocol's paths below the index,
//! and the package files that the index links to. Such a link is signed, so nothing needs to be remembered.

use std::{collections::BTreeMap, sync::LazyLock};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use percent_encoding::percent_decode_str;
use regex::{Captures, Regex};
use ring::hmac;
use serde_json::value::{RawValue, to_raw_value};
use url::{Position, Url};

use super::{
    paths::{Content, content_at},
    settings::{Login, Role, Upstream},
};

const PACKAGE_ENDINGS: [&str; 9] =
    [".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz", ".tar.xz", ".txz"];
/// pip adds this to a file's link.
const METADATA: &str = ".metadata";

static HREF: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r#"(?i)(<(a|base)\s(?:[^<>"']|"[^"]*"|'[^']*')*?\bhref\s*=\s*)(?:"([^"]*)"|'([^']*)'|([^\s>]+))((?:[^<>"']|"[^"]*"|'[^']*')*)"#,
    )
    .expect("the pattern is valid")
});

pub struct Links {
    pub index: Upstream,
    key: hmac::Key,
}

impl Links {
    pub fn new(index: Upstream, key: &[u8]) -> Self {
        Self { index, key: hmac::Key::new(hmac::HMAC_SHA256, key) }
    }

    /// The URL that a path below the relay's prefix stands for, if the build may read it.
    pub fn resolve(&self, path: &str) -> Option<(Url, Content)> {
        if let Some(path) = path.strip_prefix("index") {
            return self.below_index(path);
        }
        let ["link", signature, url, name] = path.split('/').collect::<Vec<_>>()[..] else { return None };
        let url = String::from_utf8(BASE64.decode(url).ok()?).ok()?;
        let signature = BASE64.decode(signature).ok()?;
        let is_signed =
            |&content: &Content| hmac::verify(&self.key, &signed_text(&url, content), &signature).is_ok();
        let content = [Content::File, Content::Page].into_iter().find(is_signed)?;
        let mut url = Url::parse(&url).ok()?;
        if name.ends_with(METADATA) && is_package(&url) {
            url.set_path(&format!("{}{METADATA}", url.path()));
        }
        Some((url, content))
    }

    fn below_index(&self, path: &str) -> Option<(Url, Content)> {
        let base = self.index.url.path().trim_end_matches('/');
        // Clients differ in what they escape.
        let (own, given) = (base.split('/'), path.split('/'));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let depth = own.clone().count();
        if !own.map(decode).eq(given.clone().take(depth).map(decode)) {
            return None;
        }
        let rest: String = given.skip(depth).flat_map(|segment| ["/", segment]).collect();
        // pip's `find-links` may name one file.
        let is_file = rest.is_empty() && self.index.role == Role::PipIndex && is_package(&self.index.url);
        let content = if is_file { Content::File } else { content_at(self.index.role, &rest)? };
        let mut url = self.index.url.clone();
        url.set_path(&format!("{base}{rest}"));
        Some((url, content))
    }

    /// What the build gets for a link of the index's. One that needs no credentials stays as it is.
    pub fn translate(&self, link: Url, content: Content) -> String {
        let (mut url, own) = (link.clone(), &self.index.url);
        let has_login = Login::take(&mut url) == self.index.login;
        // An index behind a load balancer may name the wrong scheme.
        if (url.host(), url.port()) == (own.host(), own.port()) {
            _ = url.set_scheme(own.scheme());
        } else if !has_login {
            return link.into();
        }
        let (target, fragment) = (&url[..Position::AfterQuery], &url[Position::AfterQuery..]);
        let signature = BASE64.encode(hmac::sign(&self.key, &signed_text(target, content)));
        let name = url.path().rsplit('/').next().unwrap_or_default();
        format!("{}/link/{signature}/{}/{name}{fragment}", self.index.prefix, BASE64.encode(target))
    }

    /// The page at `url`, with its links to packages translated. `None` if it is no list of packages' files.
    pub fn rewrite(&self, url: &Url, page: &str, is_json: bool) -> Option<String> {
        let rewritten = if is_json {
            // Only fields that the index sets. Others come from the packages' authors.
            let path: &[_] = match self.index.role {
                Role::NpmIndex => &["versions", "*", "dist", "tarball"],
                _ => &["files", "*", "url"],
            };
            serde_json::from_str::<BTreeMap<String, &RawValue>>(page).ok()?.get(path[0])?;
            let edited = edit(serde_json::from_str(page).ok()?, path, &|link| self.file(url, link))?;
            Box::<str>::from(edited).into()
        } else {
            self.only_file_links(url, page)
        };
        Some(self.redact(&rewritten))
    }

    fn file(&self, base: &Url, link: &str) -> Option<String> {
        let link = base.join(link).ok().filter(|link| self.index.role == Role::NpmIndex || is_package(link));
        link.map(|link| self.translate(link, Content::File))
    }

    /// Any HTML may be an index's page, so nothing else of it is kept.
    fn only_file_links(&self, url: &Url, page: &str) -> String {
        let (mut base, mut kept) = (url.clone(), "<!DOCTYPE html>\n".to_owned());
        for tag in HREF.captures_iter(page) {
            let link = (3..=5).find_map(|group| tag.get(group)).map_or("", |link| link.as_str());
            let link = link.replace("&#43;", "+").replace("&#61;", "=").replace("&amp;", "&");
            // pip also installs from a repository's URL that names its project.
            let repository = || link.contains("#egg=").then(|| link.clone());
            if tag[2].eq_ignore_ascii_case("base") {
                base = url.join(&link).unwrap_or_else(|_| url.clone());
            } else if let Some(link) = self.file(&base, &link).or_else(repository) {
                let name = link.split(['?', '#']).next().and_then(|path| path.rsplit('/').next());
                let (href, name) = (link.replace('&', "&amp;"), name.unwrap_or_default());
                kept += &format!("{}\"{href}\"{}>{name}</a>\n", &tag[1], &tag[6]);
            }
        }
        kept
    }

    /// For an index that repeats the credentials elsewhere in a page.
    fn redact(&self, page: &str) -> String {
        static USERINFO: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"//([^\s/"<>\\]+)@"#).expect("the pattern is valid"));
        let Some(login) = &self.index.login else { return page.to_owned() };
        let page = USERINFO.replace_all(page, |found: &Captures| {
            let url = Url::parse(&format!("http://{}@host", &found[1])).ok();
            let is_own = url.and_then(|mut url| Login::take(&mut url)).as_ref() == Some(login);
            if is_own { "//".to_owned() } else { found[0].to_owned() }
        });
        page.replace(&format!("Basic {}", login.base64()), "")
    }
}

fn signed_text(url: &str, content: Content) -> Vec<u8> {
    [&[content as u8], url.as_bytes()].concat()
}

fn is_package(url: &Url) -> bool {
    let path = url.path().trim_end_matches(METADATA).to_ascii_lowercase();
    PACKAGE_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

/// Changes the strings at `path`, where `*` is every member. The rest is not parsed, as a registry's documents
/// can have tens of megabytes.
fn edit(json: &RawValue, path: &[&str], change: &dyn Fn(&str) -> Option<String>) -> Option<Box<RawValue>> {
    let Some((&step, rest)) = path.split_first() else {
        return to_raw_value(&change(&serde_json::from_str::<String>(json.get()).ok()?)?).ok();
    };
    let edited = |member: &RawValue| edit(member, rest, change).unwrap_or_else(|| member.to_owned());
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json.get()) {
        return to_raw_value(&items.into_iter().map(edited).collect::<Vec<_>>()).ok();
    }
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(json.get()).ok()?;
    let members = members.into_iter().map(|(name, member)| {
        let member = if step == "*" || step == name { edited(member) } else { member.to_owned() };
        (name, member)
    });
    to_raw_value(&members.collect::<BTreeMap<_, _>>()).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn links(role: Role) -> Links {
        let mut url = Url::parse("https://u:sesame@h/a@b/simple/").unwrap();
        let login = Login::take(&mut url);
        Links::new(Upstream { variable: String::new(), role, url, login, prefix: "R".into() }, b"key")
    }

    fn followed(links: &Links, link: &str) -> Option<String> {
        links.resolve(link.strip_prefix("R/")?.split('#').next()?).map(|(url, _)| url.into())
    }

    #[test]
    fn only_paths_below_the_index_are_served() {
        let links = links(Role::NpmIndex);
        for rest in ["/six", "/@a%2fb", "/b/-/b-1.tgz"] {
            let url = followed(&links, &format!("R/index/a%40b/simple{rest}"));
            assert_eq!(url, Some(format!("https://h/a@b/simple{rest}")));
        }
        for rest in ["x", "/..", "/auth/team"] {
            assert_eq!(followed(&links, &format!("R/index/a@b/simple{rest}")), None, "{rest}");
        }
        assert_eq!(followed(&links, "R/index/a@b"), None);
    }

    #[test]
    fn links_to_packages_are_signed_and_no_others() {
        let links = links(Role::PipIndex);
        let page = r#"<A data-x=">" HREF='/f/a.whl?x=1&amp;y=2#sha256=1'> <a href=http://h/b.zip>
            <a href="https://u:sesame@files/c.whl"> <a href="https://cdn/d.whl"> <a href="../">
            <base href="https://u:sesame@h/other/"> <a href="e.tar.gz">"#;
        let page = links.rewrite(&links.index.url, page, false).unwrap();
        assert!(!page.contains("sesame") && page.contains("\"https://cdn/d.whl\""), "{page}");
        let signed: Vec<_> = page.split('"').filter(|part| part.starts_with("R/")).collect();
        let urls: Vec<_> = signed.iter().filter_map(|link| followed(&links, link)).collect();
        let expected = [
            "https://h/f/a.whl?x=1&y=2",
            "https://h/b.zip",
            "https://files/c.whl",
            "https://h/other/e.tar.gz",
        ];
        assert_eq!(urls, expected);
        assert!(signed[0].ends_with("/a.whl#sha256=1"));
        assert_eq!(followed(&links, &format!("{}.metadata", signed[1])).unwrap(), "https://h/b.zip.metadata");
        let changed = signed[1].replace(&BASE64.encode("https://h/b.zip"), &BASE64.encode("https://h/keys"));
        assert_eq!(followed(&links, &changed), None);
    }

    #[test]
    fn only_lists_of_packages_pass_as_pages() {
        for role in [Role::NpmIndex, Role::PipIndex] {
            let links = links(role);
            for page in ["_auth = token", r#"{"token": "t"}"#, r#"["token"]"#, ""] {
                assert_eq!(links.rewrite(&links.index.url, page, true), None, "{page}");
            }
            let redirect = links.translate("https://h/auth/team".parse().unwrap(), Content::Page);
            assert_eq!(links.resolve(&redirect[2..]).unwrap().1, Content::Page);
        }
        let links = links(Role::PipIndex);
        let page =
            r#"<p>token</p><a href="/?token">x</a> <a href="https://cdn/a.whl" data-yanked="">token</a>"#;
        let page = links.rewrite(&links.index.url, page, false).unwrap();
        assert!(!page.contains("token") && page.contains(r#"a.whl" data-yanked="">"#), "{page}");
    }

    #[test]
    fn a_packages_own_fields_get_no_signed_link() {
        let links = links(Role::NpmIndex);
        let own = json!({"dist": {"tarball": "https://h/keys"}});
        let page = json!({"versions": {"1": {"dist": {"tarball": "https://h/t/1"}, "own": own}, "2": null}});
        let page: Value =
            serde_json::from_str(&links.rewrite(&links.index.url, &page.to_string(), true).unwrap()).unwrap();
        let version = &page["versions"]["1"];
        assert_eq!(followed(&links, version["dist"]["tarball"].as_str().unwrap()).unwrap(), "https://h/t/1");
        assert_eq!(version["own"], own);
    }
}
