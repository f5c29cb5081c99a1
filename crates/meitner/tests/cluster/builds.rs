//! Builds in builder pods.

use std::fs;

use meitner_testkit::zip;

use crate::{chart::Release, support::restricted_tenant};

const MAIN: &str = include_str!("../../../../examples/python-dependency/main.py");
const REQUIREMENTS: &str = include_str!("../../../../examples/python-dependency/requirements.txt");

#[tokio::test]
async fn a_build_installs_a_dependency() {
    let platform = &Release::shared().await;
    let mut files = vec![("main.py".to_owned(), MAIN.as_bytes().to_vec())];
    let mut requirements = REQUIREMENTS.to_owned();
    // For a node that reaches no package index.
    if let Some(wheels) = std::env::var_os("MEITNER_TEST_WHEELS") {
        requirements += "--no-index\n--find-links wheels\n";
        for wheel in fs::read_dir(wheels).unwrap().map(Result::unwrap) {
            files.push((format!("wheels/{}", wheel.file_name().display()), fs::read(wheel.path()).unwrap()));
        }
    }
    files.push(("requirements.txt".to_owned(), requirements.into_bytes()));
    let files: Vec<_> = files.iter().map(|(name, content)| (name.as_str(), content.as_slice())).collect();
    platform.setup.write("source.zip", zip(&files));

    let shop = restricted_tenant(platform, "build").await;
    shop.environment("python", 0).await;
    shop.cli("pkg create --name built --env python --src source.zip").await.ok();
    shop.cli("fn create --name count --pkg built --entrypoint main.main --url /count").await.ok();
    assert_eq!(shop.first_answer("/count").await.ok(), "1,234,567\n");
    let info = shop.cli("pkg info --name built").await.ok();
    assert!(info.contains("Successfully installed humanize"), "{info}");
}
