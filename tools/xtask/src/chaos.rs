//! Faults on the test cluster, with two replicas under load. The rows are in `crates/meitner/tests/chaos`.

use anyhow::Result;
use serde_json::json;

use crate::{
    cargo::{self, Built},
    cluster, images,
    shell::{Run, target},
};

const ROWS: [&str; 10] = [
    "upgrade",
    "limits",
    "leader",
    "outage",
    "deleted-pods",
    "killed-pods",
    "removal",
    "uninstall",
    "cycles-cluster",
    "cycles-namespace",
];
/// Those that are quick, and pass on a machine of any speed.
const SHORT_ROWS: &str = "upgrade,limits,uninstall";
const CYCLES: u32 = 1000;
const CLAIM: &str = "shared-archives";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Run only the quick rows that do not depend on the machine's speed
    #[arg(long, conflicts_with = "rows")]
    short: bool,
    /// Run only these rows
    #[arg(long, value_delimiter = ',', default_values = ROWS, value_parser = ROWS)]
    rows: Vec<String>,
    /// How often a tenant is added and removed in each watch scope
    #[arg(long, default_value_t = CYCLES)]
    cycles: u32,
    /// Use the test cluster if it is running, and leave it running
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    images: images::Options,
}

pub fn on_a_cluster(options: &Options) -> Result<()> {
    let built = cargo::build(&["--package", "meitner", "--test", "chaos"])?;
    cluster::run_tests(&options.images, options.keep, || match options.short {
        true => run_short(&built),
        false => run_rows(&built, &options.rows.join(","), options.cycles),
    })
}

/// Needs a running cluster with the images loaded, and leaves the chart there with two replicas.
pub fn run_short(built: &Built) -> Result<()> {
    run_rows(built, SHORT_ROWS, CYCLES)
}

fn run_rows(built: &Built, rows: &str, cycles: u32) -> Result<()> {
    claim_shared_volume()?;
    let claim = format!("persistence.existingClaim={CLAIM}");
    let values = ["replicas=2", "persistence.enabled=true", "persistence.accessMode=ReadWriteMany", &claim];
    cluster::install_chart(&values.map(str::to_owned))?;
    let mut suite = cluster::suite(built.path("chaos")?)?;
    suite
        .arg("--nocapture")
        .env("MEITNER_TEST_ROWS", rows)
        .env("MEITNER_TEST_CYCLES", cycles.to_string())
        .run()
}

/// On one node, a folder is storage that replicas can share.
fn claim_shared_volume() -> Result<()> {
    let folder = cluster::script("folder").read()?;
    let (modes, size) = (["ReadWriteMany"], json!({"storage": "1Gi"}));
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "meitner"}},
        {
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": CLAIM},
            "spec": {
                "accessModes": modes, "capacity": size, "hostPath": {"path": folder},
                "claimRef": {"namespace": "meitner", "name": CLAIM},
            },
        },
        {
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": CLAIM, "namespace": "meitner"},
            "spec": {"accessModes": modes, "resources": {"requests": size}},
        },
    ]});
    let file = target("shared-archives.json");
    std::fs::write(&file, objects.to_string())?;
    cluster::exec().args(["kubectl", "apply", "--server-side", "--filename"]).arg(file).run()
}
