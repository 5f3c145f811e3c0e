//! Sends that wait for a consumer's reply.

use std::time::Duration;

use apogee_client::{Client, Error, Message, Producer};
use futures_util::future::try_join_all;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Cluster, PATIENCE, Server, eventually, unique};
use crate::{connect, next, numbered, one_queue, text, two_brokers};

/// A consumer that replies to each request with its body in brackets.
async fn echo(client: &Client, topic: &str) -> AbortOnDropHandle<()> {
    let mut consumer = client.consumer(topic).group(format!("{topic}-echo")).await.unwrap();
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let request = next(&mut consumer).await;
            let reply = Message::new(format!("[{}]", text(&request))).tag("echo").property("region", "eu");
            request.reply(reply).await.unwrap();
            request.ack().await.unwrap();
        }
    }))
}

async fn ask_numbered(producer: &Producer, count: u32) {
    let requests =
        numbered(0..count).map(|message| producer.request(message).timeout(PATIENCE).into_future());
    for (number, reply) in try_join_all(requests).await.unwrap().iter().enumerate() {
        assert_eq!((reply.body(), reply.tag()), (format!("[{number}]").as_bytes(), Some("echo")));
        assert_eq!(reply.properties().collect::<Vec<_>>(), [("region", "eu")]);
    }
}

mod portable {
    use super::*;

    #[tokio::test]
    async fn each_of_many_requests_gets_its_own_reply_in_a_namespace() {
        let (cluster, topic) = (Cluster::start(), unique("staging%prices"));
        let client = one_queue(connect(cluster.nameserver()).await, &topic).await;
        let _echo = echo(&client, &topic).await;
        let [one, other] = [client.producer(&topic).await.unwrap(), client.producer(&topic).await.unwrap()];
        tokio::join!(ask_numbered(&one, 100), ask_numbered(&other, 50));
    }

    #[tokio::test]
    async fn a_request_times_out_and_its_late_reply_is_not_taken_for_the_next_ones() {
        let (cluster, topic) = (Cluster::start(), unique("prices"));
        let client = one_queue(connect(cluster.nameserver()).await, &topic).await;
        let producer = client.producer(&topic).await.unwrap();
        let error = producer.request("nobody listens").timeout(Duration::from_secs(3)).await.unwrap_err();
        assert!(matches!(error, Error::NoReply { .. }) && error.to_string().contains(&topic), "{error}");
        let _echo = echo(&client, &topic).await;
        ask_numbered(&producer, 1).await;
    }

    #[tokio::test]
    async fn a_reply_needs_a_request_and_closing_ends_the_wait_for_one() {
        let (cluster, topic) = (Cluster::start(), unique("prices"));
        let client = one_queue(connect(cluster.nameserver()).await, &topic).await;
        let producer = client.producer(&topic).await.unwrap();
        let mut consumer = client.consumer(&topic).await.unwrap();
        producer.send("plain").await.unwrap();
        let plain = next(&mut consumer).await;
        let error = plain.reply("unasked").await.unwrap_err();
        assert!(
            matches!(error, Error::Invalid { .. }) && error.to_string().contains("no request"),
            "{error}"
        );
        plain.ack().await.unwrap();

        let asking = tokio::spawn(producer.request("asked").timeout(PATIENCE).into_future());
        let request = next(&mut consumer).await;
        assert_eq!(request.properties().count(), 0);
        assert!(matches!(
            request.reply(Message::new("later").delay_level(1)).await,
            Err(Error::Invalid { .. })
        ));
        producer.close().await;
        assert!(matches!(asking.await.unwrap(), Err(Error::Closed { .. })));
    }
}

#[tokio::test]
async fn requests_are_answered_by_way_of_either_broker() {
    let (client, _servers) = two_brokers(&[]).await;
    let _echo = echo(&client, "orders").await;
    ask_numbered(&client.producer("orders").await.unwrap(), 40).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_requester_is_known_again_after_a_kill_of_the_broker() {
    let mut server = Server::serve(&[]);
    let client = one_queue(connect(server.nameserver()).await, "prices").await;
    let producer = client.producer("prices").await.unwrap();
    let mut consumer = client.consumer("prices").await.unwrap();
    let asking = tokio::spawn(producer.request("before").timeout(PATIENCE).into_future());
    let request = next(&mut consumer).await;
    block_in_place(|| server.restart());
    eventually("the reply to get through", async || request.reply("late").await.is_ok()).await;
    assert_eq!(asking.await.unwrap().unwrap().body(), b"late");
}
