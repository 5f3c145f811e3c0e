package interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/** Notes the broker's checks of a producer's transactions, and answers as it was last told. */
final class Checker {
    private final List<JSONObject> checks = new CopyOnWriteArrayList<>();
    private volatile String outcome = "unknown";

    String check(byte[] body, Object topic, Object transactionId) {
        checks.add(new JSONObject()
            .fluentPut("body", new String(body, UTF_8))
            .fluentPut("topic", topic)
            .fluentPut("unique_id", transactionId));
        return outcome;
    }

    void answer(String next) {
        outcome = next;
    }

    List<JSONObject> checks() {
        return List.copyOf(checks);
    }
}
