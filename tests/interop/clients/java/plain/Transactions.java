package interop;

import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** Local transactions that end as their argument says. */
record Transactions(Checker checker) implements TransactionListener {
    @Override
    public LocalTransactionState executeLocalTransaction(Message message, Object outcome) {
        return state((String) outcome);
    }

    @Override
    public LocalTransactionState checkLocalTransaction(MessageExt half) {
        return state(checker.check(half.getBody(), half.getTopic(), half.getTransactionId()));
    }

    private static LocalTransactionState state(String outcome) {
        return switch (outcome) {
            case "commit" -> LocalTransactionState.COMMIT_MESSAGE;
            case "rollback" -> LocalTransactionState.ROLLBACK_MESSAGE;
            default -> LocalTransactionState.UNKNOW;
        };
    }
}
