//! What `mqadmin` and RocketMQ's dashboard ask about a broker itself, and about its clients.

use std::collections::BTreeMap;

use apogee_broker::{Broker, Dating, Rate, Rates};
use apogee_common::message_id::parse_offset_id;
use apogee_common::remoting::bodies::{ConnectionData, TopicList};
use apogee_common::remoting::{Command, FieldError, Header, VERSION, request, response};
use apogee_common::{Timestamp, names};
use serde_json::json;

use super::dispatch::{Answer, Client, success};
use super::push;
use super::refusal::Refusal;

/// RocketMQ's queues and locks that have nothing in their place here, so that nothing ever waits in them.
const NEVER_WAITING: [&str; 5] = [
    "pageCacheLockTimeMills",
    "sendThreadPoolQueueSize",
    "sendThreadPoolQueueHeadWaitTimeMills",
    "pullThreadPoolQueueSize",
    "pullThreadPoolQueueHeadWaitTimeMills",
];

/// Each replica answers these for itself.
pub(super) fn is_about_this_replica(code: i32) -> bool {
    matches!(code, request::RUNTIME_INFO | request::BROKER_CONFIG)
}

pub(super) async fn about_this_replica(broker: &Broker, code: i32, is_master: bool) -> Answer {
    if code == request::BROKER_CONFIG { Ok(config(broker)) } else { runtime_info(broker, is_master).await }
}

async fn runtime_info(broker: &Broker, is_master: bool) -> Answer {
    let now = Timestamp::now();
    let ((figures, _), [sent, delivered]) = (broker.figures(Dating::Skipped, now).await?, broker.rates(now));
    let mut table = BTreeMap::from(NEVER_WAITING.map(|key| (key.to_owned(), "0".to_owned())));
    let mut put = |key: &str, value: &dyn ToString| table.insert(key.into(), value.to_string());
    let speeds = |rates: Rates| {
        [rates.ten_seconds, rates.minute, rates.ten_minutes]
            .map(|rate| format!("{:.2}", rate.per_second))
            .join(" ")
    };
    put("putTps", &speeds(sent));
    for key in ["getTotalTps", "getTransferredTps", "getTransferedTps"] {
        put(key, &speeds(delivered));
    }
    for (way, Rates { total, today, yesterday, .. }) in [("Put", sent), ("Get", delivered)] {
        put(&format!("msg{way}TotalTodayNow"), &total);
        put(&format!("msg{way}TotalTodayMorning"), &(total - today));
        put(&format!("msg{way}TotalYesterdayMorning"), &(total - today - yesterday));
    }
    let disk_bytes = (figures.disk_used_bytes + figures.disk_free_bytes).max(1);
    put("commitLogDiskRatio", &(figures.disk_used_bytes as f64 / disk_bytes as f64));
    put("commitLogMaxOffset", &broker.commit_point());
    put("putMessageSizeTotal", &figures.sent_bytes);
    put("earliestMessageTimeStamp", &broker.oldest_message().await?.unwrap_or(now));
    put("bootTimestamp", &figures.since);
    put("brokerVersion", &VERSION);
    put("brokerVersionDesc", &concat!("Apogee-", env!("CARGO_PKG_VERSION")));
    put("brokerActive", &is_master);
    put("timerReadBehind", &(figures.timers_late_ms / 1000));
    put("timerOffsetBehind", &0);
    put("timerCongestNum", &(figures.timers + figures.retries));
    Ok(success().json(&json!({ "table": table })))
}

/// As Java properties: those of a `broker.conf` that mean the same here, and what `apogee config` shows.
fn config(broker: &Broker) -> Command {
    let config = broker.config();
    let levels: Vec<_> = config.delay_levels.iter().map(|level| format!("{}s", level.as_secs())).collect();
    let classic: [(&str, &dyn ToString); 13] = [
        ("brokerClusterName", &config.cluster),
        ("brokerName", &config.name),
        ("autoCreateTopicEnable", &config.auto_create_topics),
        ("autoCreateSubscriptionGroup", &config.auto_create_groups),
        ("defaultTopicQueueNums", &config.default_queues),
        ("maxMessageSize", &config.max_message_bytes),
        ("messageDelayLevel", &levels.join(" ")),
        ("timerMaxDelaySec", &config.max_delay.as_secs()),
        ("recallMessageEnable", &config.recall),
        ("transactionTimeOut", &config.transaction_check_delay.as_millis()),
        ("transactionCheckInterval", &config.transaction_check_interval.as_millis()),
        ("transactionCheckMax", &config.transaction_max_checks),
        ("enablePropertyFilter", &config.sql_filters),
    ];
    let classic = classic.map(|(key, value)| format!("{key}={}\n", value.to_string()));
    let ours = broker.settings().into_iter().map(|setting| format!("{}={}\n", setting.key, setting.value));
    success().field("version", "{}").body(classic.into_iter().chain(ours).collect::<String>())
}

pub(super) fn rates(broker: &Broker, header: &Header) -> Answer {
    let (key, now) = (header.text("statsKey")?, Timestamp::now());
    let rates = match (header.text("statsName")?, key.split_once('@')) {
        ("TOPIC_PUT_NUMS", _) => broker.topic_rates(key, now)?,
        ("GROUP_GET_NUMS", Some((topic, group))) => {
            broker.group_rates(group, Some(topic), now).pop().unwrap_or_default()
        }
        ("BROKER_PUT_NUMS", _) => broker.rates(now)[0],
        ("BROKER_GET_NUMS", _) => broker.rates(now)[1],
        _ => {
            return Err(Refusal::invalid(
                "the statistics are TOPIC_PUT_NUMS, GROUP_GET_NUMS, BROKER_PUT_NUMS and BROKER_GET_NUMS",
            ));
        }
    };
    let item = |rate: Rate| json!({ "sum": rate.count, "tps": rate.per_second });
    Ok(success().json(&json!({ "statsMinute": item(rates.minute), "statsHour": item(rates.hour), "statsDay": item(rates.day) })))
}

pub(super) async fn system_topics(broker: &Broker) -> Answer {
    let config = broker.config();
    let all = broker.topics().await?.into_iter().map(|(name, _)| name);
    let own = all.filter(|name| {
        names::is_system_topic(name, &config.cluster, &config.name) && !names::belongs_to_group(name)
    });
    let reserved = names::SYSTEM_TOPICS.iter().map(ToString::to_string);
    Ok(success().json(&TopicList { topic_list: own.chain(reserved).collect() }))
}

pub(super) fn producers(broker: &Broker, header: &Header) -> Answer {
    let connections =
        broker.producers(header.text("producerGroup")?).into_iter().map(|producer| ConnectionData {
            client_id: producer.client_id,
            client_addr: producer.address.to_string(),
            language: producer.language.into(),
            version: producer.version,
        });
    let connections = Vec::from_iter(connections);
    if connections.is_empty() {
        return Err(Refusal::new(response::SYSTEM_ERROR, "the producer group has no members on this broker"));
    }
    Ok(success().json(&json!({ "connectionSet": connections })))
}

/// Asks a consumer how it stands, or has it consume one message.
pub(super) async fn ask_consumer(client: &Client, header: &Header) -> Answer {
    let broker = client.session.broker();
    let fields = header.plain_fields().filter(|(key, _)| *key != "brokerName");
    let mut question = fields
        .fold(Command::new(push::envelope(header.envelope.code)), |question, (key, value)| {
            question.field(key, value)
        });
    if header.envelope.code == request::CONSUME_DIRECTLY {
        let id = header.text("msgId")?;
        let (_, position) = parse_offset_id(id).ok_or_else(|| FieldError::invalid("msgId", id))?;
        let record = broker.find_by_position(position, client.store_host).await?;
        let record =
            record.ok_or_else(|| Refusal::new(response::NOT_FOUND, "no message has that offset id"))?;
        question = question.field("brokerName", &broker.config().name).body(record);
    }
    Ok(broker.ask_consumer(header.text("consumerGroup")?, header.text("clientId")?, question).await?)
}
