//! The smallest function in each language.

use crate::Tenant;

pub const LANGUAGES: [&str; 5] = ["python", "python-fastapi", "node", "go", "binary"];

impl Tenant<'_> {
    /// Writes a function that answers with this text, and gives the flag that names its file.
    pub fn answering(&self, language: &str, text: &str) -> String {
        let source = match language {
            "python" => format!("def main(): return {text:?}"),
            "python-fastapi" => {
                format!("import fastapi\ndef main(request): return fastapi.Response({text:?})")
            }
            "node" => format!("module.exports = () => ({{ status: 200, body: {text:?} }})"),
            "go" => format!(
                "package main\nimport \"net/http\"\n\
                 func Handler(w http.ResponseWriter, r *http.Request) {{ w.Write([]byte({text:?})) }}\n"
            ),
            _ => format!("printf {text}"),
        };
        let file = self.code(language.trim_end_matches("-fastapi"), &source);
        format!("{} {file}", if language == "go" { "--src" } else { "--code" })
    }
}
