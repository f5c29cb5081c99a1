//! Idle connections cannot use up the server's file descriptors.

use meitner_testkit::setup;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use tokio::net::TcpStream;

use crate::greeter;

#[tokio::test]
async fn idle_connections_leave_room_under_a_low_descriptor_limit() {
    let own = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: own.current.max(Some(4096)), ..own }).unwrap();
    let platform = setup!().start().await;
    let (shop, server) = (greeter(&platform, "shop").await, platform.server());
    let low = Rlimit { current: Some(1024), maximum: Some(1024) };
    prlimit(Pid::from_raw(server.pid as i32), Resource::Nofile, low).unwrap();

    let mut idle = Vec::new();
    for (address, count) in [(server.functions, 1500), (server.api, 200), (server.admin, 200)] {
        for _ in 0..count {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
    }
    assert_eq!(shop.call("/hello").await.ok(), shop.name);
    let open = server.descriptors().len();
    assert!(open < 600, "{open} descriptors are open");
    // This needs the API, the store and a new instance.
    shop.environment("python", 0).await;
    shop.function("new", "python", "def main():\n  return 'new'", "").await;
    assert_eq!(shop.call("/new").await.ok(), "new");
}
