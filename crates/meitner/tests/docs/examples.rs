//! Each page's examples run in one shell, against a server of their own. No command is tried twice.

use std::{os::unix::fs::symlink, path::Path};

use futures::{StreamExt, stream};
use meitner_testkit::{Output, default_timeout, setup};

use crate::{
    REPOSITORY,
    markdown::{Page, Part},
};

/// Printed before each command, to tell their outputs apart.
const SEPARATOR: char = '\u{1e}';

struct Example {
    command: String,
    /// Its standard output, where `…` stands for any text.
    expected: Option<String>,
}

fn examples(page: &Page) -> Vec<Example> {
    let (mut examples, mut is_skipped) = (Vec::new(), false);
    for part in &page.parts {
        match part {
            Part::Text(line) => {
                is_skipped = line.starts_with("<!-- not run: ");
                let setup = line.strip_prefix("<!-- setup: ").and_then(|rest| rest.strip_suffix(" -->"));
                examples.extend(setup.map(|command| Example { command: command.to_owned(), expected: None }));
            }
            Part::Code { language, lines } => match language.as_str() {
                _ if is_skipped => {}
                "sh" | "bash" | "shell" => examples.extend(script(lines)),
                "console" => examples.push(transcript(lines)),
                _ => {}
            },
        }
    }
    examples
}

/// Commands, each perhaps with `# => OUTPUT` at its end or on the next line.
fn script(lines: &[String]) -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    for line in lines.join("\n").replace("\\\n", "").lines() {
        let (command, expected) = line.split_once("# => ").map_or((line, None), |(a, b)| (a, Some(b)));
        if !command.trim().is_empty() {
            examples.push(Example { command: command.to_owned(), expected: None });
        }
        if let Some(expected) = expected {
            examples.last_mut().unwrap().expected = Some(expected.to_owned());
        }
    }
    examples
}

/// `$ COMMAND` and all of its output, which may be that of a failure.
fn transcript(lines: &[String]) -> Example {
    let command = lines[0].strip_prefix("$ ").expect("a transcript starts with `$ `");
    Example { command: format!("{command} || [ $? = 1 ]"), expected: Some(lines[1..].join("\n")) }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('…') else { return pattern == text };
    let Some(rest) = text.strip_prefix(start) else { return false };
    (0..=rest.len()).filter_map(|skipped| rest.get(skipped..)).any(|rest| matches(pattern, rest))
}

async fn run(examples: &[Example]) -> Result<(), String> {
    let setup = setup!();
    symlink(Path::new(REPOSITORY).join("examples"), setup.work_dir().join("examples")).unwrap();
    let mut script = include_str!("prelude.sh").to_owned();
    script.extend(examples.iter().map(|example| format!("printf {SEPARATOR}\n{}\n", example.command)));
    // `timeout` ends the whole process group, and so the server too.
    let mut shell = setup.command("timeout");
    shell.arg((2 * default_timeout()).as_secs().to_string()).args(["bash", "-c", &script]);
    shell.env("BINARY", &setup.binary);
    let output = Output::of(shell).await;
    let printed: Vec<_> = examples.iter().zip(output.stdout.split(SEPARATOR).skip(1)).collect();
    if !output.is_ok() {
        let (command, text) = printed.last().map_or(("meitner serve", ""), |(it, text)| (&it.command, text));
        return Err(format!("`{command}` ended with {:?}:\n{text}{}", output.code, output.stderr));
    }
    assert_eq!(printed.len(), examples.len(), "the shell ended early");
    for (Example { command, expected }, text) in printed {
        match expected {
            Some(expected) if !matches(expected, text.trim_end()) => {
                return Err(format!("`{command}` printed\n{text}\nand not\n{expected}"));
            }
            // It exits with 0 whatever the response's status.
            None if command.starts_with("curl ") => return Err(format!("`{command}` needs `# => OUTPUT`")),
            _ => {}
        }
    }
    Ok(())
}

#[tokio::test]
async fn shell_examples_work_as_written() {
    let pages = Page::all().into_iter().map(|page| (examples(&page), page.path));
    let pages: Vec<_> = pages.filter(|(examples, _)| !examples.is_empty()).collect();
    assert!(pages.iter().any(|(_, path)| path == Path::new("README.md")), "the README has no examples");
    let runs = stream::iter(&pages).map(async |(examples, path)| {
        run(examples).await.map_err(|error| format!("{}: {error}", path.display()))
    });
    let failures: Vec<_> = runs.buffer_unordered(4).filter_map(async |result| result.err()).collect().await;
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}
