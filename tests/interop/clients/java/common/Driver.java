package interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import com.alibaba.fastjson.serializer.SerializerFeature;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.HashMap;
import java.util.Map;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/** Answers each line of JSON on standard input with one on standard output. */
final class Driver {
    static final String NAMESERVER = System.getenv("NAMESRV_ADDR");
    /** A cold JVM on a busy machine can miss the default of three seconds. */
    static final int TIMEOUT_MILLIS = 20_000;
    /** Above the broker's limit, so that it is the broker that refuses. */
    static final int MAX_MESSAGE_BYTES = 12 << 20;
    /**
     * A push consumer announces a rebalance by heartbeat, but drops that one if another is under
     * way. A broker may then refuse its pulls until the next, which by default is 30 seconds off.
     */
    static final int HEARTBEAT_MILLIS = 3_000;

    /** An operation that has a result. */
    interface Query {
        Object answer(JSONObject request) throws Exception;
    }

    /** An operation that has none. */
    interface Command {
        void run(JSONObject request) throws Exception;
    }

    private final Map<String, Query> operations = new HashMap<>();

    Driver() {
        // Libraries log to System.out, which must carry only answers.
        System.setOut(System.err);
        query("header_encoding", request -> RemotingCommand.getSerializeTypeConfigInThisServer());
    }

    void query(String name, Query query) {
        operations.put(name, query);
    }

    void command(String name, Command command) {
        query(name, request -> {
            command.run(request);
            return null;
        });
    }

    void serve() throws IOException {
        var requests = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var answers = new PrintStream(new FileOutputStream(FileDescriptor.out), true, UTF_8);
        for (String line = requests.readLine(); line != null; line = requests.readLine()) {
            JSONObject answer = answer(JSON.parseObject(line));
            answers.println(
                JSON.toJSONString(answer, SerializerFeature.DisableCircularReferenceDetect));
        }
        Runtime.getRuntime().halt(0);
    }

    private JSONObject answer(JSONObject request) {
        try {
            Object result = operations.get(request.getString("op")).answer(request);
            return new JSONObject().fluentPut("result", result);
        } catch (Exception error) {
            error.printStackTrace();
            return describe(error);
        }
    }

    /** Clients wrap the server's answer in exceptions of their own, so the innermost code wins. */
    private static JSONObject describe(Exception error) {
        var answer = new JSONObject();
        for (Throwable cause = error; cause != null; cause = cause.getCause()) {
            answer.put("error", cause.toString());
            if (cause instanceof MQBrokerException refusal) {
                answer.put("code", refusal.getResponseCode());
            } else if (cause instanceof MQClientException refusal) {
                answer.put("code", refusal.getResponseCode());
            }
        }
        return answer;
    }
}
