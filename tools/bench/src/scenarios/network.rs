//! What the address rule costs a function's start, connections and downloads.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use serde_json::json;

use super::Bench;
use crate::{client::Client, load::CallStats, results::Record, tenant::Tenant};

/// Answers with the median time of a connection in ms, and the rate of a download in MiB/s.
const CODE: &str = r#"
import socket, statistics, time

def fetch(mebibytes, buffer):
    start, left = time.perf_counter(), mebibytes << 20
    with socket.socket() as connection:
        connection.settimeout(10)
        connection.connect(("127.0.0.1", PORT))
        connection.sendall(mebibytes.to_bytes(2, "big"))
        while count := connection.recv_into(buffer):
            left -= count
    assert left == 0
    return time.perf_counter() - start

def main():
    buffer = bytearray(1 << 18)
    connection = statistics.median(fetch(0, buffer) for _ in range(CONNECTIONS))
    return f"[{connection * 1000}, {MEBIBYTES / fetch(MEBIBYTES, buffer)}]"
"#;

pub fn beside_the_host(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    if bench.testbed.is_cluster() {
        return Ok(());
    }
    connections(bench, record)?;
    starts(bench, record)
}

/// First calls with no pool, on two servers in turn.
fn starts(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let without = bench.testbed.without_address_rule(bench.options)?;
    Tenant::with(bench.testbed, 0, |one| {
        Tenant::with(&without, 0, |other| {
            let mut sides =
                [(one, bench.testbed, CallStats::default()), (other, &without, CallStats::default())];
            for number in 0..bench.size(2, 0, 30) {
                for (tenant, testbed, stats) in &mut sides {
                    let function = tenant.add_hello(&format!("f{number}"), json!({}))?;
                    tenant.enable([&function])?;
                    let (mut client, start) = (Client::to(&testbed.router)?, Instant::now());
                    stats.add(client.check(&function.call), start);
                }
            }
            record.time("start", &sides[0].2, 50)?;
            record.time("start-without-rule", &sides[1].2, 50)
        })
    })
}

fn connections(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let (listener, is_over) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, AtomicBool::new(false));
    let (address, (connections, mebibytes, rounds)) =
        (listener.local_addr()?, bench.size((5, 2, 1), (0, 0, 0), (300, 1000, 7)));
    let code =
        format!("PORT, CONNECTIONS, MEBIBYTES = {}, {connections}, {mebibytes}\n{CODE}", address.port());
    let measure = |tenant: &Tenant<'_>| {
        let grant = json!({"metadata": {"annotations": {"meitner/egress": address.to_string()}}});
        bench.testbed.api.patch(&tenant.path(), &grant)?;
        let function = tenant.add_function("fetch", &code, "", json!({}))?;
        tenant.enable([&function])?;
        let (mut client, mut all) = (Client::default(), Vec::new());
        for _ in 0..rounds {
            ensure!(client.status(&function.call)? == 200, "the function failed: {}", client.last_body());
            let host = Command::new("python3").args(["-c", &format!("{code}\nprint(main())")]).output()?;
            let (inside, outside): ([f64; 2], [f64; 2]) =
                (serde_json::from_str(&client.last_body())?, serde_json::from_slice(&host.stdout)?);
            all.push([inside[0], outside[0], inside[0] - outside[0], inside[1], outside[1]]);
        }
        for (index, figure) in
            ["connection", "host-connection", "connection-cost", "download", "host-download"]
                .iter()
                .enumerate()
        {
            all.sort_by(|one, other| one[index].total_cmp(&other[index]));
            record.set(figure, all[rounds / 2][index]);
        }
        Ok(())
    };
    thread::scope(|threads| {
        threads.spawn(|| {
            let mebibyte = vec![0; 1 << 20];
            for mut connection in listener.incoming().flatten().take_while(|_| !is_over.load(Relaxed)) {
                let mut count = [0; 2];
                let _ = connection.read_exact(&mut count);
                let _ = (0..u16::from_be_bytes(count)).try_for_each(|_| connection.write_all(&mebibyte));
            }
        });
        let result = Tenant::with(bench.testbed, 0, measure);
        is_over.store(true, Relaxed);
        TcpStream::connect(address)?;
        result
    })
}
