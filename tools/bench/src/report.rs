//! Results as a Markdown table, and the `report` mode.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    chart,
    results::{Platform, Run},
    targets::{ROWS, Row, number},
};

pub fn write(files: &[PathBuf], folder: &Path) -> Result<()> {
    let runs = merge(files)?;
    let table = table(&runs);
    let save = |name: &str, text: &str| {
        let file = folder.join(name);
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&file, text))
            .with_context(|| format!("cannot write {}", file.display()))
    };
    save("results.md", &table)?;
    for (name, figures) in chart::CHARTS {
        if let Some(svg) = chart::draw(figures, &runs) {
            save(&format!("{name}.svg"), &svg)?;
        }
    }
    println!("{table}\nThe table and the charts are in {}", folder.display());
    Ok(())
}

/// One run per subject, in the order of the table's columns.
fn merge(files: &[PathBuf]) -> Result<Vec<Run>> {
    let (mut runs, mut hardware) = (BTreeMap::new(), None);
    for file in files {
        let run = Run::read(file)?;
        let first = hardware.get_or_insert_with(|| run.hardware.clone());
        ensure!(
            *first == run.hardware,
            "{} is from {}, not {first}; ratios need one machine",
            file.display(),
            run.hardware
        );
        match runs.entry(run.subject) {
            Entry::Vacant(entry) => drop(entry.insert(run)),
            Entry::Occupied(mut entry) => {
                entry.get_mut().quick |= run.quick;
                entry.get_mut().scenarios.extend(run.scenarios);
            }
        }
    }
    Ok(runs.into_values().collect())
}

pub fn table(runs: &[Run]) -> String {
    let fission = runs.iter().find(|run| run.subject.platform == Platform::Fission);
    let mut lines = vec![
        ["Scenario"]
            .into_iter()
            .chain(runs.iter().map(|run| run.subject.title()))
            .map(String::from)
            .collect(),
    ];
    for row in ROWS.iter().filter(|row| runs.iter().any(|run| run.figure(row.figure).is_some())) {
        let cells = runs.iter().map(|run| cell(row, run, fission).unwrap_or_default());
        lines.push([format!("{} ({})", row.title, row.unit)].into_iter().chain(cells).collect());
    }
    let mut text = aligned(&lines) + "\n";
    for run in runs {
        let (title, records) = (run.subject.title(), || run.scenarios.values());
        let right: usize = records().map(|record| record.right_answers).sum();
        let failed: u64 = records().flat_map(|record| record.failures.values()).sum();
        let quick = if run.quick { " **A quick run: its figures mean nothing.**" } else { "" };
        text +=
            &format!("- {title}: {right} right answers and {failed} failures, on {}.{quick}\n", run.hardware);
        for (scenario, record) in &run.scenarios {
            text.extend(
                record.failures.iter().map(|(cause, count)| format!("  - `{scenario}`: {count} × {cause}\n")),
            );
            text.extend(
                record.broke.iter().map(|cause| format!("  - `{scenario}` did not finish: {cause}\n")),
            );
        }
    }
    text
}

fn cell(row: &Row, run: &Run, fission: Option<&Run>) -> Option<String> {
    let value = run.figure(row.figure)?;
    let mut parts = vec![number(value)];
    parts.extend(
        row.floor.and_then(|floor| run.figure(floor)).map(|floor| format!("floor {}", number(floor))),
    );
    let targets = row.targets.iter().filter(|target| target.applies_to(run.subject));
    parts.extend(targets.filter_map(|target| target.verdict(value, run, fission, row)));
    Some(parts.join("; "))
}

/// Markdown that also reads well in a terminal.
fn aligned(lines: &[Vec<String>]) -> String {
    let columns = 0..lines.first().map_or(0, Vec::len);
    let widths: Vec<usize> = columns
        .map(|column| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0))
        .collect();
    let rule: Vec<String> = widths.iter().map(|width| "-".repeat(*width)).collect();
    let print = |line: &Vec<String>| {
        line.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} ")).collect::<String>() + "|\n"
    };
    lines.iter().take(1).chain([&rule]).chain(lines.iter().skip(1)).map(print).collect()
}
