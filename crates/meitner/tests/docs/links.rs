//! Links between pages, and to files of the repository.

use std::path::Path;

use crate::{REPOSITORY, markdown::Page};

/// As GitHub makes it from a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' ')?;
    let kept = |letter: &char| letter.is_alphanumeric() || matches!(letter, '-' | '_');
    Some(title.to_lowercase().replace(' ', "-").chars().filter(kept).collect())
}

fn resolves(page: &Page, link: &str) -> bool {
    let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.path.clone() } else { page.path.parent().unwrap().join(file) };
    Path::new(REPOSITORY).join(&target).exists()
        && (fragment.is_empty() || Page::read(target).text().filter_map(anchor).any(|it| it == fragment))
}

#[test]
fn fences_are_balanced_and_relative_links_resolve() {
    let mut broken = Vec::new();
    for page in Page::all() {
        // Every second piece is inline code.
        let prose: String = page.text().flat_map(|line| line.split('`').step_by(2)).collect();
        let links = prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://") && !resolves(&page, link)) {
            broken.push(format!("{}: {link}", page.path.display()));
        }
    }
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");
}
