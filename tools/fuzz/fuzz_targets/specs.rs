//! Input: the text of a spec file.

#![no_main]

use std::path::Path;

use meitner_specs::Specs;
use meitner_triggers::cron::Schedule;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut specs = Specs::default();
    let unread = specs.add_text(Path::new("fuzzed.yaml"), text);
    specs.place("default", text.len() % 2 == 1);
    let report = specs.validate(Schedule::parse);
    for problem in unread.iter().chain(&report.errors).chain(&report.warnings) {
        assert!(!problem.to_string().is_empty());
    }
    assert!(specs.objects.iter().all(|object| !object.key().namespace.is_empty()));
});
