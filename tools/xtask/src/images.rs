//! Meitner's images as one `docker save` archive. `deploy/images` has the same as Containerfiles.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::{
    cargo,
    layers::{self, Layer, copy, extract_debian},
    shell::{Run, command},
};

#[derive(clap::Args)]
pub struct Options {
    /// Use the binaries of the test build, which are slower but much quicker to make
    #[arg(long)]
    debug: bool,
    /// Take `meitner` and `meitner-agent` from this folder, and build nothing
    #[arg(long, value_name = "FOLDER", conflicts_with = "debug", value_parser = |path: &str| std::path::absolute(path))]
    binaries: Option<PathBuf>,
    /// Leave out the images of other environments
    #[arg(long, value_delimiter = ',', default_values = ENVIRONMENTS, value_parser = ENVIRONMENTS)]
    environments: Vec<String>,
}

const ENVIRONMENTS: [&str; 5] = ["python", "python-fastapi", "node", "go", "binary"];
/// In every Debian layer. Wheels and Node addons count on the C++ library.
const BASICS: &str = "ca-certificates,libgcc-s1,libstdc++6,dash,bash,coreutils,findutils,grep,sed";

impl Options {
    pub fn for_tests(binaries: PathBuf) -> Self {
        let environments = ENVIRONMENTS.map(str::to_owned).into();
        Self { debug: false, binaries: Some(binaries), environments }
    }

    fn binaries(&self) -> Result<PathBuf> {
        match (&self.binaries, self.debug) {
            (Some(folder), _) => Ok(folder.clone()),
            (None, true) => cargo::build_for_tests()?.binaries(),
            (None, false) => cargo::build(&["--release", "--package", "meitner", "--bins"])?.binaries(),
        }
    }
}

struct Image {
    name: String,
    layers: Vec<&'static str>,
    entry_point: &'static [&'static str],
}

fn image(name: &str, layers: &[&'static str], entry_point: &'static [&'static str]) -> Image {
    Image { name: name.to_owned(), layers: layers.to_vec(), entry_point }
}

fn images_of(environment: &str) -> Vec<Image> {
    let runtime = |layers, entry_point| image(&format!("{environment}-env"), layers, entry_point);
    let builder = |layers| image(&format!("{environment}-builder"), layers, &[]);
    match environment {
        "python" => vec![
            runtime(&["python", "python-libraries", "servers"], &["python3", "/app/python/server.py"]),
            builder(&["python", "servers", "python-build"]),
        ],
        "python-fastapi" => vec![
            runtime(
                &["python", "fastapi-libraries", "servers"],
                &["python3", "/app/python-fastapi/server.py"],
            ),
            builder(&["python", "servers", "python-build"]),
        ],
        "node" => vec![
            runtime(&["node", "node-libraries", "servers"], &["node", "/app/node/server.mjs"]),
            builder(&["node", "npm", "servers", "node-build"]),
        ],
        "go" => vec![
            runtime(&["base", "agent"], &["/meitner-agent", "__server", "go"]),
            builder(&["base", "go", "servers", "go-build"]),
        ],
        _ => vec![
            runtime(&["base", "agent"], &["/meitner-agent", "__server", "binary"]),
            builder(&["base", "servers", "binary-build"]),
        ],
    }
}

pub fn build(options: &Options) -> Result<PathBuf> {
    if !crate::shell::is_installed("mmdebstrap") {
        crate::cluster::install_programs()?;
    }
    let binaries = options.binaries()?;
    fs::create_dir_all(layers::folder())?;
    let mut images = vec![
        image("meitner", &["base", "meitner"], &["/meitner"]),
        image("agent", &["base", "agent"], &["/meitner-agent"]),
    ];
    images.extend(options.environments.iter().flat_map(|environment| images_of(environment)));

    let mut made = BTreeMap::new();
    let mut manifest = Vec::new();
    let mut files = vec!["manifest.json".to_owned()];
    for image in &images {
        for name in &image.layers {
            if !made.contains_key(name) {
                made.insert(*name, layer(name, &binaries)?);
            }
        }
        let layers: Vec<&Layer> = image.layers.iter().map(|name| &made[name]).collect();
        let config = format!("{}.json", image.name);
        fs::write(layers::folder().join(&config), configuration(image, &layers).to_string())?;
        let layers: Vec<&String> = layers.iter().map(|layer| &layer.file).collect();
        manifest.push(json!({"Config": config, "RepoTags": tags(&image.name), "Layers": layers}));
        files.push(config);
    }
    fs::write(layers::folder().join("manifest.json"), Value::from(manifest).to_string())?;
    files.extend(made.into_values().map(|layer| layer.file));
    let archive = layers::folder().join("images.tar");
    command("tar").arg("-C").arg(layers::folder()).arg("-cf").arg(&archive).args(files).read()?;
    Ok(archive)
}

/// Environments also get Fission's names, so that users' specs run on the test cluster.
fn tags(name: &str) -> Vec<String> {
    let mut tags = vec![format!("docker.io/meitner/{name}:{}", env!("CARGO_PKG_VERSION"))];
    if name.ends_with("-env") || name.ends_with("-builder") {
        tags.extend(["ghcr.io", "docker.io"].map(|registry| format!("{registry}/fission/{name}:latest")));
    }
    tags
}

fn configuration(image: &Image, layers: &[&Layer]) -> Value {
    json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": layers.iter().map(|layer| &layer.digest).collect::<Vec<_>>()},
        "config": {
            "User": "65532:65532",
            "Entrypoint": image.entry_point,
            "Env": [
                "PATH=/usr/local/bin:/usr/local/go/bin:/usr/bin:/bin",
                "HOME=/tmp",
                "LANG=C.UTF-8",
                "PYTHONUNBUFFERED=1",
            ],
        },
    })
}

fn layer(name: &str, binaries: &Path) -> Result<Layer> {
    let debian = |packages: &str| {
        let packages = format!("{BASICS},{packages}");
        layers::make(name, Some(&packages), |root| extract_debian(root, &packages))
    };
    let file = |from: &Path, to: &str| layers::make(name, None, |root| copy(root, from, to));
    match name {
        "base" => debian("libc6"),
        "python" => {
            let packages = format!("{BASICS},python3,python3-pip");
            layers::make(name, Some(&packages), |root| {
                extract_debian(root, &packages)?;
                compile_python(&root.join("usr/lib"))
            })
        }
        "node" => debian("nodejs"),
        "npm" => {
            let npm = Path::new(&command("npm").args(["root", "--global"]).read()?).join("npm");
            layers::make(name, Some(&command("npm").arg("--version").read()?), |root| {
                copy(root, npm, "usr/local/lib/npm")?;
                fs::create_dir_all(root.join("usr/local/bin"))?;
                Ok(std::os::unix::fs::symlink("../lib/npm/bin/npm-cli.js", root.join("usr/local/bin/npm"))?)
            })
        }
        "go" => layers::make(name, Some(&command("go").arg("version").read()?), |root| {
            copy(root, command("go").args(["env", "GOROOT"]).read()?, "usr/local/go")
        }),
        "meitner" => file(&binaries.join("meitner"), "meitner"),
        "agent" => file(&binaries.join("meitner-agent"), "meitner-agent"),
        "servers" => layers::make(name, None, |root| {
            copy(root, "environments", "app")?;
            compile_python(&root.join("app/python"))
        }),
        "python-libraries" => python_libraries(name, "environments/python/libraries.txt"),
        "fastapi-libraries" => python_libraries(name, "environments/python-fastapi/libraries.txt"),
        "node-libraries" => {
            let wanted = fs::read_to_string("environments/node/package.json")?;
            layers::make(name, Some(&wanted), |root| {
                layers::write(root, "app/node/package.json", wanted.as_bytes())?;
                let install = ["install", "--silent", "--no-audit", "--no-fund", "--no-package-lock"];
                command("npm").args(install).current_dir(root.join("app/node")).run()
            })
        }
        _ => match name.strip_suffix("-build") {
            Some(language) => layers::make(name, None, |root| {
                fs::create_dir_all(root.join("usr/local/bin"))?;
                let script = format!("#!/bin/sh\nexec /bin/sh /app/{language}/build \"$@\"\n");
                layers::write(root, "usr/local/bin/build", script.as_bytes())?;
                command("chmod").arg("755").arg(root.join("usr/local/bin/build")).read().map(drop)
            }),
            None => bail!("no layer is named {name}"),
        },
    }
}

/// Installs wheels for the Python of the `python` layer, which must have been made.
fn python_libraries(name: &str, list: &str) -> Result<Layer> {
    layers::make(name, Some(&fs::read_to_string(list)?), |root| {
        let listing = command("tar").arg("-tf").arg(layers::folder().join("python.tar")).read()?;
        let Some(version) = listing.lines().find_map(|path| path.strip_prefix("./usr/bin/python3.")) else {
            bail!("the python layer has no /usr/bin/python3.N");
        };
        let packages = root.join(format!("usr/local/lib/python3.{version}/dist-packages"));
        let mut pip = command("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]);
        pip.args(["--only-binary=:all:", "--python-version", &format!("3.{version}"), "-r", list]);
        pip.arg("--target").arg(&packages).run()?;
        compile_python(&packages)
    })
}

/// Saves each pod from compiling the modules anew. It only helps if this machine has the same Python version.
fn compile_python(folder: &Path) -> Result<()> {
    let compile = ["-m", "compileall", "-qq", "-j0", "--invalidation-mode=unchecked-hash"];
    // Some packages hold files that are not meant to compile, so the exit status says nothing.
    command("python3").args(compile).arg(folder).status()?;
    Ok(())
}
