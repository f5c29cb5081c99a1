//! Which built-in server stands in for an Environment's image.

use std::fmt;

/// The annotation on an Environment that overrides the choice by image name.
pub const RUNTIME_ANNOTATION: &str = "meitner/runtime";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Python,
    PythonFastapi,
    Node,
    Go,
    Binary,
}

impl Kind {
    pub const ALL: [Kind; 5] = [Kind::Python, Kind::PythonFastapi, Kind::Node, Kind::Go, Kind::Binary];

    /// The value of the annotation, and the folder under `environments/`.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Python => "python",
            Kind::PythonFastapi => "python-fastapi",
            Kind::Node => "node",
            Kind::Go => "go",
            Kind::Binary => "binary",
        }
    }

    /// Picks the server for a runtime or builder image. The error names the choices.
    pub fn for_environment(image: &str, annotation: Option<&str>) -> Result<Kind, String> {
        let choices = || Kind::ALL.map(Kind::name).join(", ");
        if let Some(name) = annotation.map(str::trim).filter(|name| !name.is_empty()) {
            return Kind::named(name).ok_or_else(|| {
                format!("annotation {RUNTIME_ANNOTATION} is {name:?}; set it to one of {}", choices())
            });
        }
        Kind::for_image(image).ok_or_else(|| {
            format!(
                "image {image:?} needs a cluster: on one machine, use an image named {}, or set annotation \
                 {RUNTIME_ANNOTATION} to one of {}",
                Kind::ALL.map(|kind| format!("{kind}-env")).join(", "),
                choices()
            )
        })
    }

    fn named(name: &str) -> Option<Kind> {
        let name = if name.eq_ignore_ascii_case("nodejs") { "node" } else { name };
        Kind::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    /// Matches whole words of the repository's last part, so that `django-env` is not Go.
    fn for_image(image: &str) -> Option<Kind> {
        let name = image.rsplit('/').next()?.split([':', '@']).next()?.to_ascii_lowercase();
        let words: Vec<&str> = name.split(['-', '_']).collect();
        words.windows(2).find_map(|pair| match pair {
            ["fastapi", "env" | "builder"] => Some(Kind::PythonFastapi),
            [language, "env" | "builder"] => Kind::named(language),
            _ => None,
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn image_names_pick_the_server() {
        for (image, kind) in [
            ("ghcr.io/fission/python-env", Kind::Python),
            ("fission/python-builder:latest", Kind::Python),
            ("ghcr.io/fission/python-fastapi-env:1.35", Kind::PythonFastapi),
            ("localhost:5000/go-env/node-env-22@sha256:ab", Kind::Node),
            ("ghcr.io/fission/go-builder-1.26", Kind::Go),
            ("my-binary-env", Kind::Binary),
        ] {
            assert_eq!(Kind::for_environment(image, None), Ok(kind), "{image}");
        }
    }

    #[test]
    fn the_annotation_wins_and_unknown_names_list_the_choices() {
        assert_eq!(Kind::for_environment("python-env", Some("NodeJS")), Ok(Kind::Node));
        for (image, annotation) in [("acme/django-env", None), ("", None), ("python-env", Some("ruby"))] {
            let message = Kind::for_environment(image, annotation).unwrap_err();
            assert!(message.contains("python, python-fastapi, node, go, binary"), "{message}");
        }
    }
}
