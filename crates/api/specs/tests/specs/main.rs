#![allow(clippy::unwrap_used)]

mod applying;
mod packing;
mod reading;

use std::path::PathBuf;

use meitner_specs::{Error, Specs};

const APP: &str = include_str!("app.yaml");

struct Project(tempfile::TempDir);

impl Project {
    fn new(specs: impl AsRef<[u8]>) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.write("specs/app.yaml", specs);
        project.write("src/main.py", "print(1)");
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    fn read(&self) -> Result<Specs, Error> {
        let mut specs = Specs::read(&self.path("specs"), None)?;
        specs.place("default", false);
        Ok(specs)
    }
}
