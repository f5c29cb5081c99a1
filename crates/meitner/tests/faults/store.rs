//! A data folder that must not be used.

use std::fs;

use meitner_testkit::{Output, setup};

use crate::greeter;

#[tokio::test]
async fn a_damaged_or_newer_store_is_refused_by_name_and_left_as_it_is() {
    let mut platform = setup!().start().await;
    let name = greeter(&platform, "shop").await.name.clone();
    let second = Output::of(platform.setup.serve_command()).await.failed();
    assert!(second.contains("another Meitner server"), "{second}");
    platform.server().terminate();
    assert!(platform.server().ended().await.success());

    type Harm = fn(&mut Vec<u8>);
    let cases: [(&str, Harm, &str); 7] = [
        ("resources.db", |bytes| bytes[4096..].fill(0xab), "damaged"),
        ("resources.db", |bytes| bytes.truncate(bytes.len() / 2), "damaged"),
        ("resources.db", Vec::clear, "damaged"),
        // SQLite's user version.
        ("resources.db", |bytes| bytes[63] = 99, "has format 99"),
        ("authority.json", |bytes| bytes.truncate(40), "damaged"),
        ("format", |bytes| *bytes = b"99\n".into(), "has format 99"),
        ("format", |bytes| *bytes = b"one\n".into(), "damaged"),
    ];
    for (file, harm, expected) in cases {
        let path = platform.setup.data_dir.join(file);
        let sound = fs::read(&path).unwrap();
        let mut harmed = sound.clone();
        harm(&mut harmed);
        fs::write(&path, &harmed).unwrap();
        let refusal = Output::of(platform.setup.serve_command()).await.failed();
        assert!(refusal.contains(&format!("data/{file}")) && refusal.contains(expected), "{file}: {refusal}");
        assert!(fs::read(&path).unwrap() == harmed, "{file} was changed");
        fs::write(&path, sound).unwrap();
    }
    platform.restart().await;
    assert_eq!(platform.existing(&name).call("/hello").await.ok(), "hello");
}
