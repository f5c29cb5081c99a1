//! Reading a spec folder.

use std::fs;
use std::path::{Path, PathBuf};

use meitner_resources::schema::{Shape, nearest};
use meitner_resources::{API_VERSION, KINDS};
use serde_json::Value;
use serde_saphyr::Spanned;

use crate::document::{ARCHIVE_UPLOAD_SPEC, Converter, DEPLOYMENT_CONFIG};
use crate::patterns::Ignore;
use crate::yaml::{self, Node};
use crate::{
    ArchiveSpec, DeploymentConfig, Diagnostic, Error, SPEC_KINDS, SpecObject, Specs, sorted_children,
};

const LARGEST_FILE: u64 = 16 * 1024 * 1024;

impl Specs {
    /// Reads every `.yaml` and `.yml` file under `dir`. `ignore_file` lies in `dir` and replaces
    /// `.specignore`. The error lists the problems of all files.
    pub fn read(dir: &Path, ignore_file: Option<&str>) -> Result<Self, Error> {
        if !dir.is_dir() {
            return Err(Error::NoFolder(dir.to_owned()));
        }
        let mut files = Vec::new();
        find_files(dir, dir, &read_ignore(dir, ignore_file)?, &mut files)?;
        let mut specs = Self { dir: dir.to_owned(), ..Self::default() };
        let mut errors = Vec::new();
        for file in files {
            match read_text(&file) {
                Ok(text) => errors.extend(specs.add_text(&file, &text)),
                Err(Error::Invalid(problems)) => errors.extend(problems),
                Err(other) => return Err(other),
            }
        }
        Error::unless_empty(errors).map(|()| specs)
    }

    /// Adds the documents in `text` as if `file` held it, and returns the errors.
    pub fn add_text(&mut self, file: &Path, text: &str) -> Vec<Diagnostic> {
        let mut errors = Vec::new();
        for chunk in yaml::split(text) {
            match chunk.parse() {
                Err((line, message)) => errors.push(Diagnostic { file: file.to_owned(), line, message }),
                Ok(root) => {
                    let mut converter = Converter::new(file, &chunk, &root);
                    errors.extend(self.add_document(&mut converter, &root).err());
                    errors.append(&mut converter.errors);
                    self.warnings.append(&mut converter.warnings);
                }
            }
        }
        errors
    }

    fn add_document(&mut self, converter: &mut Converter, root: &Spanned<Node>) -> Result<(), Diagnostic> {
        let entries = match &root.value {
            Node::Map(entries) => entries,
            Node::Scalar(Value::Null) => return Ok(()),
            _ => {
                return Err(
                    converter.problem("", "is not a spec; start it with `kind:`, or list it in .specignore")
                );
            }
        };
        let text_of = |wanted: &str| {
            let found = entries.iter().find_map(|(key, node)| match &node.value {
                Node::Scalar(Value::String(text)) if key.value.eq_ignore_ascii_case(wanted) => {
                    Some(text.trim())
                }
                _ => None,
            });
            found.unwrap_or_default()
        };
        let kind = text_of("kind");
        if kind.eq_ignore_ascii_case(DEPLOYMENT_CONFIG.name) {
            let value = converter.convert(root, Shape::Object(&DEPLOYMENT_CONFIG), "");
            let config = DeploymentConfig {
                name: field(converter, &value, "name")?,
                uid: field(converter, &value, "uid")?,
            };
            if self.uid().is_some_and(|uid| uid != config.uid) {
                let warning =
                    converter.problem("uid", "replaces that of an earlier DeploymentConfig; keep one");
                converter.warnings.push(warning);
            }
            self.deployment = Some(config);
        } else if kind.eq_ignore_ascii_case(ARCHIVE_UPLOAD_SPEC.name) {
            let value = converter.convert(root, Shape::Object(&ARCHIVE_UPLOAD_SPEC), "");
            self.archives.push(ArchiveSpec {
                name: field(converter, &value, "name")?,
                include: field(converter, &value, "include")?,
                exclude: field(converter, &value, "exclude")?,
                root_dir: field(converter, &value, "rootdir")?,
                origin: converter.origin.clone(),
            });
        } else if let Some(kind) = SPEC_KINDS.iter().find(|known| known.kind.eq_ignore_ascii_case(kind)) {
            let review = kind.review(converter.resource(kind, root));
            let value =
                review.map_err(|violation| converter.problem(&violation.field, &violation.message))?.object;
            self.objects.push(SpecObject { kind, value, origin: converter.origin.clone() });
        } else {
            let warning = converter.problem("", &skipped(kind));
            converter.warnings.push(warning);
            if text_of("apiVersion") == API_VERSION && !KINDS.iter().any(|known| known.kind == kind) {
                let cure = "has an unknown kind, so --delete might delete its object; correct the kind, or list the file in .specignore";
                self.suspect_documents.push(converter.problem("", cure));
            }
        }
        Ok(())
    }
}

fn field<T: serde::de::DeserializeOwned + Default>(
    converter: &Converter,
    document: &Value,
    key: &str,
) -> Result<T, Diagnostic> {
    let Some(value) = document.get(key) else { return Ok(T::default()) };
    let cure =
        if matches!(key, "include" | "exclude") { "must be a list of patterns" } else { "must be text" };
    T::deserialize(value).map_err(|_| converter.problem(key, cure))
}

fn skipped(kind: &str) -> String {
    let known =
        SPEC_KINDS.iter().map(|kind| kind.kind).chain([DEPLOYMENT_CONFIG.name, ARCHIVE_UPLOAD_SPEC.name]);
    match nearest(kind, known) {
        _ if kind.is_empty() => {
            "skipped a document without a kind; add one, or list the file in .specignore".to_owned()
        }
        Some(nearest) => format!("skipped a document of kind {kind:?}; did you mean {nearest}?"),
        None => format!(
            "skipped a document of kind {kind:?}, which spec folders do not hold; apply it with kubectl"
        ),
    }
}

pub(crate) fn read_text(file: &Path) -> Result<String, Error> {
    let problem =
        |line, message: &str| Diagnostic { file: file.to_owned(), line, message: message.to_owned() };
    let metadata = file.metadata().map_err(Error::io(file))?;
    if !metadata.is_file() || metadata.len() > LARGEST_FILE {
        return Err(
            problem(1, "is not a plain file of at most 16 MiB; split it, or list it in .specignore").into()
        );
    }
    let bytes = fs::read(file).map_err(Error::io(file))?;
    yaml::decode(&bytes).map_err(|line| problem(line, "is not UTF-8 text; save the file as UTF-8").into())
}

fn read_ignore(dir: &Path, name: Option<&str>) -> Result<Ignore, Error> {
    let mut ignore = Ignore::default();
    let name = name.unwrap_or(".specignore");
    let file = dir.join(name);
    if name != ".specignore" || file.exists() {
        for (line, pattern) in (1..).zip(read_text(&file)?.trim_start_matches('\u{feff}').lines()) {
            let message = |reason| format!("{pattern:?} is not a valid pattern: {reason}");
            ignore.add(pattern).map_err(|reason| Diagnostic {
                file: file.clone(),
                line,
                message: message(reason),
            })?;
        }
    }
    Ok(ignore)
}

fn find_files(top: &Path, folder: &Path, ignore: &Ignore, files: &mut Vec<PathBuf>) -> Result<(), Error> {
    for path in sorted_children(folder).map_err(Error::io(folder))? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // Emacs locks and macOS resource forks only look like spec files.
        let is_litter = name.starts_with(".#") || name.starts_with("._");
        if is_litter || ignore.hides(path.strip_prefix(top).unwrap_or(&path), path.is_dir()) {
            continue;
        }
        if path.is_dir() && !path.is_symlink() {
            find_files(top, &path, ignore, files)?;
        } else if name.ends_with(".yaml") || name.ends_with(".yml") {
            files.push(path);
        }
    }
    Ok(())
}
