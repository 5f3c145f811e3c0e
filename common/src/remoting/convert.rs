//! Between the protocol's bodies and our own settings.

use super::bodies::{
    GroupData, QueueData, RetryGrowth, RetryPolicyData, RetryPolicyKind, RetrySteps, TopicData,
};
use crate::catalog::{GroupConfig, Queues, RetryPolicy, TopicConfig};

impl QueueData {
    pub fn new(broker_name: String, Queues { read, write, permission }: Queues) -> Self {
        Self {
            broker_name,
            perm: permission,
            read_queue_nums: read,
            write_queue_nums: write,
            topic_sys_flag: 0,
        }
    }
}

impl TopicData {
    pub fn new(topic_name: String, TopicConfig { queues, ordered, attributes }: TopicConfig) -> Self {
        Self {
            topic_name,
            read_queue_nums: queues.read,
            write_queue_nums: queues.write,
            perm: queues.permission,
            topic_filter_type: "SINGLE_TAG".into(),
            topic_sys_flag: 0,
            order: ordered,
            attributes,
        }
    }
}

impl GroupData {
    pub fn new(group_name: String, config: GroupConfig) -> Self {
        let mut policy = RetryPolicyData::default();
        match config.retry_policy {
            RetryPolicy::Default => {}
            RetryPolicy::Steps { delays_ms } => {
                policy.customized_retry_policy = Some(RetrySteps { next: delays_ms })
            }
            RetryPolicy::Exponential { initial_ms, max_ms, multiplier } => {
                policy.kind = RetryPolicyKind::Exponential;
                policy.exponential_retry_policy =
                    Some(RetryGrowth { initial: initial_ms, max: max_ms, multiplier });
            }
        }
        Self {
            group_name,
            consume_enable: config.consume_enabled,
            consume_broadcast_enable: config.broadcast_enabled,
            consume_message_orderly: config.ordered,
            retry_queue_nums: config.retry_queues,
            retry_max_times: config.max_retries,
            group_retry_policy: policy,
            attributes: config.attributes,
        }
    }
}

impl From<GroupData> for GroupConfig {
    fn from(data: GroupData) -> Self {
        let policy = data.group_retry_policy;
        let retry_policy = match (policy.kind, policy.customized_retry_policy) {
            (RetryPolicyKind::Customized, None) => RetryPolicy::Default,
            (RetryPolicyKind::Customized, Some(steps)) => RetryPolicy::Steps { delays_ms: steps.next },
            (RetryPolicyKind::Exponential, _) => {
                let RetryGrowth { initial, max, multiplier } =
                    policy.exponential_retry_policy.unwrap_or_default();
                RetryPolicy::Exponential { initial_ms: initial, max_ms: max, multiplier }
            }
        };
        Self {
            consume_enabled: data.consume_enable,
            broadcast_enabled: data.consume_broadcast_enable,
            ordered: data.consume_message_orderly,
            retry_queues: data.retry_queue_nums,
            max_retries: data.retry_max_times,
            retry_policy,
            attributes: data.attributes,
        }
    }
}
