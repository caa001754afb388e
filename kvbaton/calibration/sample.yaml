# The text that `kvbaton calibrate` measures when it is given none. A language model wrote it for this purpose.
# A channel's scale must cover its largest value, so the range of scripts and formats matters more than length.
- |
  The ferry left at six, and by half past the fog had taken the harbour, the lighthouse and most of the bow.
  Marta stood at the rail with her father's coat over her own. She had not been back to the island in nineteen
  years, and had prepared, on the train, several things to say to her brother. None of them survived the cold.

  "You'll want to go inside, miss," said the deckhand. "There's nothing to see till we hit it."

  She laughed, which surprised them both. Somewhere ahead a bell was ringing, slowly, the way it had on school
  mornings; and she found that she was counting the strokes, and that she still knew how many there would be.
- |
  Photosynthesis is the process by which plants, algae and some bacteria turn light into chemical energy. In the
  thylakoid membranes, chlorophyll absorbs photons at about 430 nm and 662 nm, and water is split to release
  oxygen. The resulting ATP and NADPH drive the Calvin cycle, in which the enzyme RuBisCO fixes CO₂:

      6 CO₂ + 6 H₂O → C₆H₁₂O₆ + 6 O₂

  Only 1–2% of the sunlight that falls on a field ends up as biomass. C4 plants (maize, sugar cane) do better in
  hot climates, because they concentrate carbon dioxide around the enzyme and so suppress photorespiration.
- |
  CITY COUNCIL DELAYS VOTE ON TRAM EXTENSION

  Councillors voted 14 to 11 on Tuesday to postpone a decision on the £212m eastern line, after an audit found
  that costs had risen by 38 per cent since 2021. "We can't sign a blank cheque," said the deputy leader, Priya
  O'Donnell (Lab). Business groups called the delay "deeply disappointing". A revised plan is due on 3 March.
- |
  7.2 Limitation of Liability. EXCEPT AS STATED IN SECTION 9, NEITHER PARTY SHALL BE LIABLE FOR INDIRECT OR
  CONSEQUENTIAL LOSS. The Tenant shall (a) keep the Premises in good repair; (b) not assign, sublet or charge
  this Lease without the Landlord's prior written consent; and (c) give not less than ninety (90) days' notice,
  provided that nothing herein shall be construed as a waiver of any right under § 14(3)(ii) of the Act.
- |
  Pt is a 67 y/o M w/ h/o HTN and T2DM, c/o chest tightness x3 days. BP 152/94, HR 88, SpO2 96% on RA.
  Labs: Na 138 mmol/L, K 4.1, creatinine 1.3 mg/dL, HbA1c 7.9%. ECG: sinus rhythm, no ST changes.
  Plan: continue metformin 500 mg b.i.d.; start atorvastatin; stress echocardiogram; follow up in 2 wks.
- |
  omg did u see the game last night?? 😂😂 3-0 down and they STILL won lol
  > no way
  yesss!!! @jo_88 owes me a pizza 🍕 #comeback #neverindoubt
  ugh fine... btw r we still on for sat? i can't do b4 7 ¯\_(ツ)_/¯
  👍 https://example.com/events?id=48213&ref=share
- |
  Low tide. The herons, grey on grey,
  stand in the ruins of the day,
  and all the boats that would be gone
  lie down, and let the mud hold on.

  Lentil soup (serves 4)
  * 250 g red lentils, rinsed
  * 1½ tsp cumin, 2 onions, ¾ cup tomatoes
  1. Soften the onions in oil for 8–10 min.
  2. Add the rest with 1 litre of stock; simmer at 95 °C until thick.
- |
  import asyncio
  from dataclasses import dataclass, field


  @dataclass
  class Bucket:
      """A token bucket that refills at `rate` per second."""

      rate: float
      level: float = 0.0
      _lock: asyncio.Lock = field(default_factory=asyncio.Lock, repr=False)

      async def take(self, n: int = 1) -> None:
          if n <= 0:
              raise ValueError(f"n must be positive, not {n!r}")
          async with self._lock:
              while self.level < n:  # TODO: wake on refill
                  await asyncio.sleep((n - self.level) / self.rate)
                  self.level += n
              self.level -= n


  if __name__ == "__main__":
      print([x**2 for x in range(10) if x % 3 != 0])
- "#include <stdint.h>\n#define MASK 0x7FFFu\n\nstatic int find(const uint32_t *a, size_t n, uint32_t key)\n{\n\tsize_t lo = 0, hi = n;\n\twhile (lo < hi) {\n\t\tsize_t mid = lo + ((hi - lo) >> 1);\n\t\tif ((a[mid] & MASK) < key)\n\t\t\tlo = mid + 1;\n\t\telse\n\t\t\thi = mid;\n\t}\n\treturn lo < n ? (int)lo : -1; /* not found */\n}\r\n\r\nfn main() -> Result<(), Box<dyn Error>> {\r\n    let v: Vec<&str> = line.split(',').collect();\r\n    Ok(())\r\n}\r\n"
- |
  <!DOCTYPE html>
  <html lang="en">
  <head><style>.card:hover { color: #1a73e8; margin: 0 auto 1.5rem; }</style></head>
  <body>
    <ul id="list"><li><a href="/docs/index.html">Docs &amp; guides</a></li></ul>
    <script>
      const load = async (id) => {
        const res = await fetch(`/api/v2/users/${id}`, { method: 'GET' });
        if (!res.ok) throw new Error('HTTP ' + res.status);
        return (await res.json()).items.filter((x) => x.active === true);
      };
    </script>
  </body>
  </html>
- |
  SELECT c.name, SUM(o.total) AS revenue
  FROM customers c LEFT JOIN orders o ON o.customer_id = c.id
  WHERE o.placed_at >= '2024-01-01' AND c.region IN ('EU', 'APAC')
  GROUP BY 1 HAVING COUNT(*) > 5 ORDER BY revenue DESC LIMIT 20;

  $ tar -xzf build.tar.gz && cd build/ && ./configure --prefix="$HOME/.local" 2>&1 | grep -E '^(err|warn)'
  2025-03-14T09:26:53.589Z ERROR [pool-3] request 7f3a9c2e-41d0-4b8e failed after 30012ms
  Traceback (most recent call last):
    File "/srv/app/jobs.py", line 118, in run
  KeyError: 'user_id'
- |
  {"id": 90417, "name": "Ångström Ltd.", "tags": ["b2b", "trial"], "owner": null, "active": false,
   "location": {"lat": -33.8688, "lon": 151.2093}, "token": "aGVsbG8gd29ybGQhIQ==", "sha": "9fceb02d0ae598e9"}

  services:
    db:
      image: postgres:16-alpine
      ports: ["5432:5432"]
      environment:
        - POSTGRES_DB=shop
- |
  ## Results

  | Quarter | Units | Revenue ($) | Change |
  |---------|------:|------------:|-------:|
  | Q1 2023 | 1,204 |   86,310.50 |  +4.2% |
  | Q2 2023 |   987 |   70,002.75 | -18.9% |

  date,sensor,value
  1999-12-31,A7,0.000314
  2000-01-01,B2,-273.15
  2000-01-02,C9,6.022e23

  2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31; 3.14159265358979; 4096 * 4096 = 16777216; 0000000000
- |
  **Theorem 3.** Let $f\colon [a,b] \to \mathbb{R}$ be continuous. Then $F(x) = \int_a^x f(t)\,dt$ is
  differentiable, and $F' = f$.

  *Proof.* Fix ε > 0, and choose δ such that |f(t) − f(x)| ≤ ε whenever |t − x| < δ. For $0 < h < \delta$,
  \[ \left| \frac{F(x+h) - F(x)}{h} - f(x) \right| \le \frac{1}{h} \int_x^{x+h} \varepsilon \, dt = \varepsilon. \]
  Hence the limit exists [4, pp. 112–115]. ∎

  Question: Which of these is prime?
  A. 51
  B. 57
  C. 59
  Answer: C
- |
  Installation
  ============

  The ``Client`` class wraps a connection.  Its methods return an *iterator*,
  which is exhausted after one pass; see also section "Caching" below.

  connect(host, port=8080[, timeout])

     Open a connection to *host*.  If the optional argument is omitted or
     "None", the default is used.  Otherwise an exception is raised.

     Changed in version 2.4: Added the keyword-only parameter.

  +-----------+----------------------------+
  | Option    | Meaning                    |
  +===========+============================+
  | "-v"      | Print more                 |
  +-----------+----------------------------+
- 这座城市的地铁每天运送超过八百万人次。为了缓解早高峰的拥挤，工程师把发车间隔缩短到了九十秒。“我们还能做得更好，”项目负责人说。
- 请把下面的函数改写成异步版本，并解释为什么这样可以提高吞吐量。模型推理分为两个阶段：预填充和解码。
- 昨日は雨だったので、駅前のカフェで本を読みました。コーヒーは一杯４５０円でした。明日は晴れるでしょうか？
- 오늘 회의는 오후 세 시에 시작합니다. 자료를 미리 읽어 오시기 바랍니다.
- Зимой река замерзает, и жители деревни ходят на другой берег пешком. Весной мост приходится строить заново. Καλημέρα, τι ώρα φεύγει το πλοίο;
- تفتح المكتبة أبوابها في الساعة التاسعة صباحًا، ويمكن استعارة خمسة كتب. שלום, מה שלומך?
- मानसून जून में आता है और किसान बुवाई शुरू करते हैं। วันนี้อากาศดีมาก
- |
  Le musée, fermé depuis l'été, rouvrira ses portes à Noël. « Nous n'avons rien perdu », assure la directrice.
  Die Geschwindigkeitsbegrenzung gilt ab Montag für alle Straßen, obwohl viele Bürger dagegen gestimmt hätten.
  ¿Cuánto cuesta el billete a Córdoba? Mañana habrá huelga, así que será mejor salir hoy.
- |
  A reunião foi adiada porque não havia informações suficientes. Perché non sei venuto ieri sera?
  Dziękuję za szybką odpowiedź. Yarın İstanbul'a gideceğiz. Tôi muốn đặt một phòng cho hai người.
- |
  Dear Ms. Okafor,

  Thank you for your letter of 12 June. I'm sorry that order #A-55821 arrived damaged. We have sent a
  replacement, and refunded €19.99 for the postage. If it hasn't reached you by Friday, please write to
  help@example.org.

  Kind regards,
  Tom Lindqvist
- messages:
    - {role: system, content: You are a careful assistant. Think step by step and keep your answers short.}
    - role: user
      content: A train covers 342 km in 2 hours 15 minutes. What's its average speed?
    - role: assistant
      content: |-
        First convert the time: 2 h 15 min = 2.25 h.

        Then 342 / 2.25 = 152, so the average speed is **152 km/h**.
    - {role: user, content: "Thanks! And in mph?"}
    - {role: assistant, content: "About 94.4 mph, since 1 mile ≈ 1.609 km."}
- messages:
    - role: user
      content: Write a Go function that reverses a slice, then explain it like I'm five.
    - role: assistant
      content: |-
        Sure! Here it is:

        ```go
        func Reverse[T any](s []T) {
            for i, j := 0, len(s)-1; i < j; i, j = i+1, j-1 {
                s[i], s[j] = s[j], s[i]
            }
        }
        ```

        Imagine a row of toys. You swap the first and the last, then the next two, until your hands meet.
- messages:
    - role: user
      content: |-
        Summarize this in two bullet points:

        "The Hanseatic League was a network of merchant towns that dominated Baltic trade from the 13th to the
        15th century. Led by Lübeck, it had no standing army or treasury, yet it waged war on Denmark and won.
        It declined as Dutch shipping grew and territorial states became stronger."
    - role: assistant
      content: |-
        - A loose alliance of towns, led by Lübeck, controlled trade in the Baltic for some 200 years.
        - It faded under pressure from Dutch competitors and stronger states.
- messages:
    - {role: user, content: "Hi"}
    - {role: assistant, content: "Hello! How can I help you today?"}
    - {role: user, content: "i've been feeling really stressed about my exams and can't sleep. any advice?"}
    - role: assistant
      content: >-
        I'm sorry to hear that. It often helps to stop studying an hour before bed, and to write down what you
        will do tomorrow, so that you needn't keep it in your head. If it goes on, do talk to someone you trust.
- messages:
    - role: system
      content: 'Call tools as JSON. Tools: [{"name": "get_weather", "parameters": {"city": {"type": "string"}}}]'
    - {role: user, content: "北京今天天气怎么样？"}
    - {role: assistant, content: '<tool_call>{"name": "get_weather", "arguments": {"city": "Beijing"}}</tool_call>'}
    - {role: user, content: "Translate your last step into French, please."}
    - {role: assistant, content: "J'ai demandé la météo de Pékin."}
