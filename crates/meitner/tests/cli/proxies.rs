//! The proxy variables, read as kubectl reads them.

use std::sync::{Arc, Mutex};

use meitner_testkit::{Output, setup};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{has, refused};

/// Notes the head of each request, and tunnels it to `port` on loopback whatever it asks for.
async fn proxy(listener: TcpListener, port: u16, heads: Arc<Mutex<String>>) {
    let mut tunnels = JoinSet::new();
    loop {
        let (mut client, heads) = (BufReader::new(listener.accept().await.unwrap().0), heads.clone());
        tunnels.spawn(async move {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
            heads.lock().unwrap().push_str(&head);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", port)).await?).await
        });
    }
}

#[tokio::test]
async fn a_remote_server_is_reached_through_the_proxy_and_a_local_one_directly() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    let local =
        serde_json::to_value(kube::config::Kubeconfig::read_from(&platform.kubeconfig).unwrap()).unwrap();
    let url: http::Uri = local["clusters"][0]["cluster"]["server"].as_str().unwrap().parse().unwrap();
    let (scheme, port) = (url.scheme_str().unwrap(), url.port_u16().unwrap());
    let with = |base: &Value, key: &str, value: &str| {
        let mut changed = base.clone();
        changed["clusters"][0]["cluster"][key] = value.into();
        changed
    };
    // No loopback address, and yet it leads to this test's server.
    let remote = with(&local, "server", &format!("{scheme}://0.0.0.0:{port}"));
    let remote = with(&remote, "tls-server-name", url.host().unwrap());

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, heads) = (listener.local_addr().unwrap().to_string(), Arc::<Mutex<String>>::default());
    let mut tasks = JoinSet::new();
    tasks.spawn(proxy(listener, port, heads.clone()));
    let (plain, login) = (format!("http://{address}"), format!("http://me:p%40ss@{address}"));
    let run = async |kubeconfig: &Value, variables: &[(&str, &str)], group: &str| {
        let mut command = platform.command(&platform.setup.binary);
        for name in ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command.env("KUBECONFIG", platform.setup.write("kubeconfig", kubeconfig.to_string()));
        command.envs(variables.iter().copied()).args([group, "list", "-n", &shop.name]);
        (Output::of(command).await, std::mem::take(&mut *heads.lock().unwrap()))
    };

    let (connect, own_port) = (format!("CONNECT 0.0.0.0:{port} "), format!("other, 0.0.0.0:{port}"));
    type Variables<'a> = &'a [(&'a str, &'a str)];
    let cases: [(&Value, Variables<'_>, &str); 10] = [
        (&local, &[("HTTPS_PROXY", &plain), ("HTTP_PROXY", &plain), ("ALL_PROXY", &plain)], ""),
        (&remote, &[("HTTPS_PROXY", &plain)], &connect),
        (&remote, &[("https_proxy", &address)], &connect),
        (&remote, &[("HTTPS_PROXY", &login)], "Basic bWU6cEBzcw=="),
        (&remote, &[("HTTPS_PROXY", &plain), ("NO_PROXY", "other,0.0.0.0:1")], &connect),
        (&remote, &[("HTTPS_PROXY", &plain), ("NO_PROXY", &own_port)], ""),
        (&remote, &[("HTTPS_PROXY", &plain), ("no_proxy", "0.0.0.0/8")], ""),
        (&remote, &[("HTTPS_PROXY", &plain), ("NO_PROXY", "*")], ""),
        (&remote, &[("HTTP_PROXY", &plain)], ""),
        (&with(&local, "proxy-url", &plain), &[("NO_PROXY", "*")], "CONNECT "),
    ];
    for (kubeconfig, variables, expected) in cases {
        // The resource API, and the control API.
        for group in ["fn", "tenant"] {
            let (output, seen) = run(kubeconfig, variables, group).await;
            assert!(output.is_ok(), "{variables:?}: {output:#?}");
            assert_eq!(seen.is_empty(), expected.is_empty(), "{variables:?}: {seen}");
            has(seen, expected);
        }
    }

    // A proxy that does not speak the protocol that its URL names.
    let (output, _) = run(&remote, &[("HTTPS_PROXY", &login.replace("http:", "ftp:"))], "fn").await;
    assert!(!output.stderr.contains("p%40ss"), "{output:#?}");
    refused(output, "socks5://");
}
