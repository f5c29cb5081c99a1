//! Bar charts as SVG: a panel per figure, each with a linear scale of its own.

use crate::{
    results::{Place, Platform, Run},
    targets::{ROWS, number},
};

pub const CHARTS: [(&str, &[&str]); 3] = [
    ("cold", &["cold", "cold-secrets", "burst-one", "burst-many", "newdeploy"]),
    ("warm", &["warm-cpu", "warm-rate", "overload-rate", "overload-p99"]),
    ("tenants", &["label-route", "label-answer", "idle-memory"]),
];

const WIDTH: usize = 720;
const LINE: usize = 22;
const BARS_START: f64 = 170.0;
const LONGEST_BAR: f64 = 440.0;

/// Nothing if none of the figures was measured.
pub fn draw(figures: &[&str], runs: &[Run]) -> Option<String> {
    let (mut shapes, mut y) = (String::new(), 0);
    for row in ROWS.iter().filter(|row| figures.contains(&row.figure)) {
        let bars: Vec<(&Run, f64)> =
            runs.iter().filter_map(|run| Some((run, run.figure(row.figure)?))).collect();
        let Some(largest) = bars.iter().map(|(_, value)| *value).reduce(f64::max) else { continue };
        y += LINE + 8;
        let better = if row.unit == "per s" { "more" } else { "less" };
        shapes += &format!(
            "<text x='12' y='{y}'><tspan font-weight='bold'>{}</tspan> ({better} is better)</text>\n",
            row.title
        );
        for (run, value) in bars {
            y += LINE;
            let length = (LONGEST_BAR * value / largest).max(1.0);
            let colour = match (run.subject.platform, run.subject.place) {
                (Platform::Fission, _) => "#8c959f",
                (_, Place::Cluster) => "#0969da",
                (_, Place::Machine) => "#54aeff",
            };
            shapes += &format!(
                "<text x='12' y='{y}'>{}</text>\
                 <rect x='{BARS_START}' y='{}' width='{length:.1}' height='16' fill='{colour}'/>\
                 <text x='{:.1}' y='{y}'>{} {}</text>\n",
                run.subject.title(),
                y - 13,
                BARS_START + length + 6.0,
                number(value),
                row.unit,
            );
        }
    }
    let height = y + 16;
    (y > 0).then(|| {
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}' height='{height}' \
             font-family='sans-serif' font-size='13' fill='#1f2328'>\n\
             <rect width='{WIDTH}' height='{height}' fill='#fff'/>\n{shapes}</svg>\n"
        )
    })
}
