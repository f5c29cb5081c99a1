//! Results as Markdown tables, and the `report` mode.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    chart,
    results::{Place, Platform, Run},
    targets::{ROWS, Row, number},
};

pub fn write(files: &[PathBuf], folder: &Path) -> Result<()> {
    let runs = merge(files)?;
    let save = |name: &str, text: &str| {
        let file = folder.join(name);
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&file, text))
            .with_context(|| format!("cannot write {}", file.display()))
    };
    save("results.md", &figures(&runs))?;
    for (name, figures) in chart::CHARTS {
        if let Some(svg) = chart::draw(figures, &runs) {
            save(&format!("{name}.svg"), &svg)?;
        }
    }
    println!("{}\nThe figures and the charts are in {}", summary(&runs), folder.display());
    Ok(())
}

/// One run per subject, in the order of the table's columns.
fn merge(files: &[PathBuf]) -> Result<Vec<Run>> {
    let (mut runs, mut hardware) = (BTreeMap::<_, Run>::new(), None);
    for file in files {
        let run = Run::read(file)?;
        let (first, this) = (hardware.get_or_insert_with(|| run.hardware.clone()), &run.hardware);
        ensure!(first == this, "{} is from {this}, not {first}; ratios need one machine", file.display());
        if let Some(earlier) = runs.get_mut(&run.subject) {
            earlier.quick |= run.quick;
            earlier.scenarios.extend(run.scenarios);
        } else {
            runs.insert(run.subject, run);
        }
    }
    Ok(runs.into_values().collect())
}

/// The tables of docs/performance.md: one for the cluster and one for one machine, with baselines in brackets.
fn figures(runs: &[Run]) -> String {
    let cell = |row: &Row, run: &Run| {
        let baseline = row.baseline.and_then(|baseline| run.figure(baseline));
        let baseline = baseline.map(|baseline| format!(" ({})", number(baseline))).unwrap_or_default();
        Some(number(run.figure(row.figure)?) + &baseline)
    };
    let of = |place| table(runs.iter().filter(|run| run.subject.place == place).collect(), cell);
    of(Place::Cluster) + &of(Place::Machine)
}

/// The figures, how they compare with the targets, and what failed.
pub fn summary(runs: &[Run]) -> String {
    let fission = runs.iter().find(|run| run.subject.platform == Platform::Fission);
    let targets = |row: &Row, run: &Run| {
        let value = run.figure(row.figure)?;
        let targets = row.targets.iter().filter(|target| target.applies_to(run.subject));
        targets.filter_map(|target| target.evaluate(value, run, fission, row)).reduce(|a, b| a + "; " + &b)
    };
    let mut text = figures(runs) + &table(runs.iter().collect(), targets);
    for run in runs {
        let (title, records) = (run.subject.title(), || run.scenarios.values());
        let right: usize = records().map(|record| record.right_answers).sum();
        let failed: u64 = records().flat_map(|record| record.failures.values()).sum();
        let quick = if run.quick { " **A quick run: its figures mean nothing.**" } else { "" };
        text +=
            &format!("- {title}: {right} right answers and {failed} failures, on {}.{quick}\n", run.hardware);
        for (scenario, record) in &run.scenarios {
            for (cause, count) in &record.failures {
                text += &format!("  - `{scenario}`: {count} × {cause}\n");
            }
            if let Some(cause) = &record.broke {
                text += &format!("  - `{scenario}` did not finish: {cause}\n");
            }
        }
    }
    text
}

/// Markdown that also reads well in a terminal. Rows without a cell are left out.
fn table(runs: Vec<&Run>, cell: impl Fn(&Row, &Run) -> Option<String>) -> String {
    let titles = runs.iter().map(|run| run.subject.title());
    let mut lines: Vec<Vec<String>> =
        vec![["Scenario"].into_iter().chain(titles).map(String::from).collect()];
    for row in ROWS.iter().filter(|row| runs.iter().any(|run| cell(row, run).is_some())) {
        let cells = runs.iter().map(|run| cell(row, run).unwrap_or_default());
        lines.push([format!("{} ({})", row.title, row.unit)].into_iter().chain(cells).collect());
    }
    if lines.len() == 1 {
        return String::new();
    }
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..=runs.len()).map(width).collect();
    lines.insert(1, widths.iter().map(|width| "-".repeat(*width)).collect());
    let print = |line: &Vec<String>| {
        line.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} ")).collect::<String>() + "|\n"
    };
    lines.iter().map(print).collect::<String>() + "\n"
}
