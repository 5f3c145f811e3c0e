package interop;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.common.message.MessageExt;

/** A consumer's handler, which notes each delivery, and is as slow and faulty as it was told. */
final class Inbox {
    private final List<JSONObject> received = new CopyOnWriteArrayList<>();
    private final JSONObject failures;
    private final long workMillis;

    Inbox(JSONObject request) {
        failures = request.getJSONObject("failures");
        workMillis = request.getLongValue("work_ms");
    }

    /** Tells whether every message was handled. */
    boolean handle(List<MessageExt> messages) {
        boolean handled = true;
        for (MessageExt message : messages) {
            handled &= handle(message);
        }
        return handled;
    }

    boolean handle(MessageExt message) {
        JSONObject delivery = Reports.delivery(message);
        received.add(delivery);
        try {
            Thread.sleep(workMillis);
        } catch (InterruptedException stopped) {
            Thread.currentThread().interrupt();
            return false;
        }
        String body = delivery.getString("body");
        long attempts = received.stream().filter(each -> body.equals(each.get("body"))).count();
        return attempts > failures.getIntValue(body);
    }

    List<JSONObject> received() {
        return List.copyOf(received);
    }
}
