use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};

use meitner_specs::pack::{LoneFile, PackError, Packed, pack};

use crate::Project;

fn packed(project: &Project, include: &[&str], exclude: &[&str]) -> Result<Packed, PackError> {
    let owned = |patterns: &[&str]| patterns.iter().map(|pattern| (*pattern).to_owned()).collect::<Vec<_>>();
    pack(project.0.path(), &owned(include), &owned(exclude), LoneFile::Zipped)
}

fn names(packed: Result<Packed, PackError>) -> Vec<String> {
    let mut zip = zip::ZipArchive::new(File::open(packed.unwrap().path()).unwrap()).unwrap();
    (0..zip.len())
        .map(|index| zip.by_index(index).unwrap().mangled_name().unwrap().display().to_string())
        .collect()
}

#[test]
fn matches_go_to_the_top_and_folders_keep_their_tree() {
    let project = Project::new("");
    for name in ["src/.env", "src/lib/a.py", "src/lib/a.log", "src/[id].js"] {
        project.write(name, "x");
    }
    assert_eq!(
        names(packed(&project, &["src/*"], &["*.log"])),
        [".env", "[id].js", "lib", "lib/a.py", "main.py"]
    );
    assert_eq!(names(packed(&project, &["src/"], &["src/lib", ".*", "*.js"])), ["src", "src/main.py"]);
    assert_eq!(names(packed(&project, &["."], &["src/"])), ["specs", "specs/app.yaml"]);
    assert_eq!(names(packed(&project, &["*/l?b/*.py", "src/[id].js"], &[])), ["[id].js", "a.py"]);
    assert_eq!(packed(&project, &["src", "absent"], &[]).unwrap().unmatched, ["absent"]);
}

#[test]
fn only_names_contents_and_execute_bits_count() {
    let project = Project::new("");
    let sum = || packed(&project, &["src"], &[]).unwrap().sha256;
    let (before, file) = (sum(), File::open(project.path("src/main.py")).unwrap());
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    file.set_permissions(fs::Permissions::from_mode(0o600)).unwrap();
    assert_eq!(sum(), before);
    file.set_permissions(fs::Permissions::from_mode(0o700)).unwrap();
    assert_ne!(sum(), before);
}

#[test]
fn a_lone_zip_is_kept_and_256_kib_is_no_literal() {
    let project = Project::new("");
    let first = packed(&project, &["src/main.py"], &[]).unwrap();
    project.write("app.jar", first.literal().unwrap().literal);
    assert_eq!(packed(&project, &["app.jar"], &[]).unwrap().sha256, first.sha256);
    for (size, is_literal) in [(262_143, true), (262_144, false)] {
        project.write("big", vec![1; size]);
        let raw = pack(project.0.path(), &["big".to_owned()], &[], LoneFile::Raw).unwrap();
        assert_eq!((raw.size, raw.literal().is_some()), (size as u64, is_literal));
    }
}

#[test]
fn what_cannot_be_packed_is_named() {
    let (project, elsewhere) = (Project::new(""), Project::new(""));
    project.write("other/main.py", "x");
    assert!(matches!(packed(&project, &["*/main.py"], &[]), Err(PackError::SameName { .. })));
    assert!(matches!(packed(&project, &["*.go"], &[]), Err(PackError::NoMatch { .. })));
    assert!(matches!(packed(&project, &["[a"], &[]), Err(PackError::BadPattern { .. })));
    for (target, problem) in
        [(project.path("src"), "holds it"), (elsewhere.path("src"), "leads out"), ("gone".into(), "nothing")]
    {
        symlink(target, project.path("src/link")).unwrap();
        assert!(packed(&project, &["src"], &[]).unwrap_err().to_string().contains(problem));
        fs::remove_file(project.path("src/link")).unwrap();
    }
    symlink("../other/main.py", project.path("src/link")).unwrap();
    assert_eq!(names(packed(&project, &["src"], &[])), ["src", "src/link", "src/main.py"]);
}
