//! Starting a spec folder and adding objects to it.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use meitner_resources::{API_VERSION, is_subdomain, kubify};
use serde_json::{Value, json};

use crate::folder::text;
use crate::read::read_text;
use crate::{DeploymentConfig, Error, Specs};

const CONFIG_FILE: &str = "fission-deployment-config.yaml";
const CONFIG_HEADER: &str = "# Objects that carry this uid belong to this folder. Do not change it.\n";
const README: &str = "\
The YAML files in this folder describe an application.

  meitner fn create --spec ...   add an object, as with any create command
  meitner spec validate          check the files
  meitner spec apply             make the server match them
  meitner spec destroy           delete what they describe
";

/// Makes `dir` a spec folder. `name` defaults to that of its parent, and `uid` to a new UUID.
pub fn init(dir: &Path, name: Option<&str>, uid: Option<&str>) -> Result<DeploymentConfig, Error> {
    fs::create_dir_all(dir).map_err(Error::io(dir))?;
    let parent = dir.join("..").canonicalize().map_err(Error::io(dir))?;
    let config = DeploymentConfig {
        name: name
            .map_or_else(|| kubify(&parent.file_name().unwrap_or_default().to_string_lossy()), str::to_owned),
        uid: uid.map_or_else(new_uuid, |uid| Ok(uid.to_owned()))?,
    };
    let document = json!({"apiVersion": API_VERSION, "kind": "DeploymentConfig", "name": config.name, "uid": config.uid});
    let file = dir.join(CONFIG_FILE);
    if !create(&file, &format!("{CONFIG_HEADER}{}", to_yaml(&[document])?))? {
        return Err(Error::Initialized(file));
    }
    create(&dir.join("README"), README)?;
    Ok(config)
}

/// Appends `documents` to one file of the folder and returns its path. The last document names the
/// file, so a function is saved as `[archive, package, function]`. If one of them is in the folder
/// already, nothing is written.
pub fn save(dir: &Path, documents: &[Value]) -> Result<PathBuf, Error> {
    let mut specs = Specs::read(dir, None)?;
    if specs.deployment.is_none() {
        return Err(Error::NoFolder(dir.to_owned()));
    }
    let file = dir.join(file_name(documents.last().unwrap_or(&Value::Null))?);
    let addition = to_yaml(documents)?;
    Error::unless_empty(specs.add_text(&file, &addition))?;
    Error::unless_empty(specs.repeats())?;
    // The file may be UTF-16, so it is written anew, and in one step so that a failure loses nothing.
    let existing = file.exists().then(|| read_text(&file)).transpose()?;
    let Some(existing) = existing else {
        return fs::write(&file, addition).map_err(Error::io(&file)).map(|()| file.clone());
    };
    let replace = || {
        let real = file.canonicalize()?;
        let mut draft = tempfile::NamedTempFile::new_in(real.parent().unwrap_or(dir))?;
        let line_end = if existing.ends_with('\n') { "" } else { "\n" };
        write!(draft, "{}{line_end}---\n{addition}", existing.trim_start_matches('\u{feff}'))?;
        draft.as_file().set_permissions(real.metadata()?.permissions())?;
        draft.persist(real).map(drop).map_err(|failure| failure.error)
    };
    replace().map_err(Error::io(&file))?;
    Ok(file)
}

/// The documents as a spec file holds them, without a status.
pub fn to_yaml(documents: &[Value]) -> Result<String, Error> {
    let texts = documents.iter().cloned().map(|mut document| {
        if let Some(fields) = document.as_object_mut() {
            fields.remove("status");
        }
        serde_saphyr::to_string(&document).map_err(|error| Error::Unwritable(error.to_string()))
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("---\n"))
}

fn file_name(object: &Value) -> Result<String, Error> {
    let prefix = match text(&object["kind"]) {
        "Environment" => "env",
        "Package" => "package",
        "Function" => "function",
        "HTTPTrigger" => "route",
        "TimeTrigger" => "timetrigger",
        "MessageQueueTrigger" => "mqtrigger",
        "KubernetesWatchTrigger" => "kubewatch",
        other => return Err(Error::Unwritable(format!("spec folders do not hold kind {other:?}"))),
    };
    let name = text(&object["metadata"]["name"]);
    if !is_subdomain(name) {
        return Err(Error::Unwritable(format!(
            "{name:?} is not a valid name; {}",
            meitner_resources::LABEL_RULE
        )));
    }
    Ok(format!("{prefix}-{name}.yaml"))
}

/// False if the file exists.
fn create(file: &Path, content: &str) -> Result<bool, Error> {
    match fs::File::create_new(file).and_then(|mut new| new.write_all(content.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        other => other.map(|()| true).map_err(Error::io(file)),
    }
}

fn new_uuid() -> Result<String, Error> {
    let random = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
    let no_random = |_| Error::Unwritable("no random numbers; give --deployid".to_owned());
    Ok(meitner_resources::uuid(random.map_err(no_random)?.expose()))
}
