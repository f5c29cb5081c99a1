use meitner_resources::Environment;
use meitner_specs::{Diagnostic, Error, Specs, init, save};
use meitner_triggers::cron::Schedule;
use serde_json::{Value, json};

use crate::{APP, Project};

fn objects(specs: impl AsRef<[u8]>) -> Vec<Value> {
    let specs = Project::new(specs).read().unwrap();
    let report = specs.validate(Schedule::parse);
    assert_eq!((report.errors, report.warnings), (vec![], vec![]));
    specs.objects.into_iter().map(|object| object.value).collect()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

fn shown(problems: &[Diagnostic]) -> String {
    problems.iter().map(|problem| format!("{problem}\n")).collect()
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let clean = objects(APP);
    assert_eq!(
        clean[0]["metadata"],
        json!({"name": "python", "namespace": "default", "labels": {"release": "1.10"}})
    );
    assert_eq!(clean[2]["spec"]["package"]["packageref"], json!({"name": "code", "namespace": "default"}));
    for variant in [
        format!("\u{feff}{APP}").into_bytes(),
        APP.replace('\n', "\r\n").into_bytes(),
        APP.replace('\n', "\r").into_bytes(),
        APP.replace("---\n", "...\n--- # é\n# only a comment\n---\n\u{feff}").into_bytes(),
        APP.replace("  labels:", "  labels: # ü").into_bytes(),
        APP.replace("concurrency", "Concurrency")
            .replace("spec:", "SPEC:")
            .replace("kind: F", "Kind: f")
            .into_bytes(),
        format!("%YAML 1.2\n---\n{APP}---\n").into_bytes(),
        utf16(&APP.replace('\n', "\r\n"), u16::to_le_bytes),
        utf16(APP, u16::to_be_bytes),
    ] {
        assert_eq!(objects(variant), clean);
    }
}

#[test]
fn pod_specs_are_read_as_go_reads_them() {
    let container = "image: python-env\n    container: {stdin: yes, mode: 0644, env: [{name: A, value: 080}, {value: no}]}";
    assert_eq!(
        objects(APP.replace("image: python-env", container))[0]["spec"]["runtime"]["container"],
        json!({"stdin": true, "mode": 420, "env": [{"name": "A", "value": "080"}, {"value": "no"}]})
    );
}

#[test]
fn problems_name_the_file_the_line_and_the_cure() {
    for (from, to, expected) in [
        (
            "concurrency: 50",
            "concurrency: many",
            ":40: spec.concurrency: is \"many\", but must be a whole number",
        ),
        (
            "concurrency: 50",
            "concurency: 5",
            ":40: spec.concurency: is not a known field and has no effect; did you mean concurrency?",
        ),
        ("secrets: null", "Concurrency: 5", ":41: spec.concurrency: is given twice"),
        ("secrets: null", "concurrency: 5", ":41: is not valid YAML"),
        ("\"@hourly\"", "@hourly", ":52: is not valid YAML"),
        ("@hourly", "* *", ":52: TimeTrigger default/tick: spec.cron: \"* *\" is not a cron schedule"),
        ("version: 3", "version: 4", ":20: Environment default/python: spec.version: is 4; use 3 or less"),
        (
            "      name: code",
            "      name: cod",
            ":46: Function default/hello: spec.package.packageref.name: Package default/cod is not in the specs; did you mean code?",
        ),
        (
            "archive://Code",
            "archive://code",
            ":32: Package default/code: spec.source.url: no ArchiveUploadSpec",
        ),
        ("archive://Code", "http://example.com", ":5: ArchiveUploadSpec Code: no Package uses it"),
        (
            "kind: TimeTrigger",
            "kind: TimeTriger",
            ":48: skipped a document of kind \"TimeTriger\"; did you mean TimeTrigger?",
        ),
        ("name: app", "name:\u{a0}app", ":2: is not valid YAML: it has a no-break space"),
        ("uid: one", "uid: one\0", ":3: is not UTF-8 text"),
    ] {
        let said = match Project::new(APP.replace(from, to)).read() {
            Ok(specs) => {
                shown(&specs.validate(Schedule::parse).errors)
                    + &shown(&specs.validate(Schedule::parse).warnings)
            }
            Err(error) => error.to_string(),
        };
        assert!(said.contains(&format!("app.yaml{expected}")), "{to}: {said}");
    }
}

#[test]
fn specignore_hides_files_and_repeats_are_errors() {
    let project = Project::new(APP);
    project.write("specs/old/copy.yml", APP);
    assert!(
        shown(&project.read().unwrap().validate(Schedule::parse).errors)
            .contains("Function default/hello is also in")
    );
    project.write("specs/.specignore", "\u{feff}/old/\r\n*.yaml\r\n!app.yaml\r\n");
    assert_eq!(project.read().unwrap().objects.len(), 4);
    assert!(matches!(Specs::read(&project.path("specs"), Some("absent")), Err(Error::Io { .. })));
}

#[test]
fn a_written_namespace_moves_only_by_force() {
    let mut specs =
        Project::new(APP.replace("metadata:\n", "metadata:\n  namespace: team\n")).read().unwrap();
    assert_eq!(specs.objects[2].value["spec"]["environment"]["namespace"], "team");
    specs.place("other", true);
    assert_eq!(Vec::from_iter(specs.namespaces()), ["other"]);
    assert_eq!(specs.validate(Schedule::parse).errors, []);
}

#[test]
fn saved_objects_read_back_and_are_never_saved_twice() {
    let project = Project::new("");
    let dir = project.path("specs");
    let mut environment = Environment::default();
    environment.metadata.name = Some("no".into());
    environment.spec.builder.command = "a\n---\nb\n".into();
    let documents = [environment.to_json()];
    assert!(matches!(save(&dir, &documents), Err(Error::NoFolder(_))));
    let config = init(&dir, None, None).unwrap();
    assert!(matches!(init(&dir, None, None), Err(Error::Initialized(_))));
    project.write("specs/env-no.yaml", utf16("# mine", u16::to_le_bytes));
    let file = save(&dir, &documents).unwrap();
    assert!(save(&dir, &documents).unwrap_err().to_string().contains("Environment no is also in"));
    assert!(std::fs::read_to_string(file).unwrap().starts_with("# mine\n---\n"));
    let specs = Specs::read(&dir, None).unwrap();
    assert_eq!(specs.deployment, Some(config));
    assert_eq!(specs.objects.iter().map(|object| object.value.clone()).collect::<Vec<_>>(), documents);
}

#[test]
fn damaged_text_gives_problems_at_real_lines() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces = ["[", "{", ": ", "- ", "\n", "  ", "&a ", "*a", "é", "~", "5", "\"", "!!binary ", "#"];
    let mut refused = 0;
    for _ in 0..300 {
        let mut text = APP.to_owned();
        for _ in 0..3 {
            let at = text.floor_char_boundary(random.usize(..text.len()));
            text.insert_str(at, pieces[random.usize(..pieces.len())]);
        }
        let mut specs = Specs::default();
        let mut problems = specs.add_text("a.yaml".as_ref(), &text);
        specs.place("default", false);
        problems.extend(specs.validate(Schedule::parse).errors);
        refused += usize::from(!problems.is_empty());
        let lines = 1..=text.lines().count() as u64 + 1;
        assert!(problems.iter().all(|problem| lines.contains(&problem.line)), "{problems:?}");
    }
    assert!(refused > 100);
}
