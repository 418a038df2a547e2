"""English of several kinds, to measure perplexity on. It was written for Weft, so no older model has learnt it.

Published figures depend on every word.
"""

import re

_STORY = """
The Ferry

Marta Olin had run the ferry at Harrow Point for thirty-one years, and in that time she had missed only four days of
work. Two were for her father's funeral, one was for a broken wrist, and the last she never explained to anybody. The
boat was small, with room for six cars and a few dozen people, and it crossed the river twelve times a day whether or
not anyone was waiting on the other side.

In the spring the county announced that it would build a bridge. A young engineer named Tobias Renn came down from the
city to take measurements, and because there was no other way to reach the far bank, he had to ride the ferry to do it.
On the first morning he stood at the rail with his instruments and tried not to look at her. On the second morning it
rained, and she opened the door of the wheelhouse and told him to come in before he ruined his notes.

"You know why I'm here," he said.

"Everybody knows why you're here. Where are you putting it?"

He showed her the map. She studied it for a long time, steering with one hand, and then she laid her finger on the place
where the second pier was meant to stand. "That's not rock," she said. "It looks like rock, and it will sound like rock
when you drill it, but there's an old channel underneath. My father lost an anchor there, and forty feet of chain."

Tobias said politely that the survey had been very thorough. But he lay awake that night in his room above the bakery,
and in the morning he telephoned his office and asked for one more hole to be drilled. It took three weeks to get the
permission. The drill went through nine feet of stone and then dropped, all at once, into soft grey mud.

He came to thank her, and found that he did not know how. If she had kept quiet, the work would have been delayed for
years, and she might have kept her boat until she was ready to give it up. He asked her why she had told him. Marta was
coiling a rope, and she finished coiling it before she answered. "My sister's children will be driving over that thing,"
she said. "Now move your feet, I've got a crossing to make."

The bridge opened two summers later, a hundred yards upstream from where it had first been drawn. There were speeches,
and a school band, and a ribbon that the wind kept pulling out of the mayor's hands. Tobias looked for her in the crowd
and could not find her. Then he walked to the railing and saw the ferry far below, halfway across the river with nobody
on board, exactly on time.
"""

_SCIENCE = """
Why Lakes Freeze From the Top

Most liquids become denser as they cool, and go on doing so until they turn solid. Water is an exception. It reaches its
greatest density at about four degrees Celsius, and below that temperature it begins to expand again. When it finally
freezes, its volume grows by roughly nine percent, which is why ice floats and why a full bottle left in the freezer may
crack.

The reason lies in the shape of the molecule. Each one consists of an oxygen atom and two hydrogen atoms, set at an
angle, so that one side carries a slight negative charge and the other a slight positive one. Neighbouring molecules
attract each other through these charges. In the liquid, such bonds are constantly broken and formed again, and the
molecules can crowd together. In ice, every molecule is held to four others in an open pattern with a good deal of empty
space.

Consider what this means for a lake in autumn. As the air grows colder, the water at the surface loses heat, becomes
heavier and sinks, and warmer water rises to take its place. The mixing carries oxygen to the bottom and brings
nutrients to the top. It continues until the whole lake is close to four degrees. After that, further cooling makes the
surface water lighter rather than heavier, so it stays where it is, and on the first still night it freezes.

The ice then acts as a lid. It keeps the wind from stirring the water, and heat can escape only by passing slowly
through it. The thicker the ice becomes, the more slowly it grows, and a layer of snow slows it further. As a result,
even in very cold regions, a deep lake seldom freezes solid. Fish spend the winter near the bottom, moving little and
eating less. Their greatest danger is not the cold but the lack of oxygen, since plants under the snow receive too
little light to replace what is used up.
"""

_RECIPE = """
Lentil Soup for a Cold Evening

This takes about fifty minutes and serves four. You will need two onions, three carrots, four cloves of garlic, 300
grams of brown lentils, a tin of tomatoes, a teaspoon of cumin, one lemon, and some olive oil.

Chop the onions and carrots into small pieces. Warm three tablespoons of oil in a heavy pot, add the vegetables with a
pinch of salt, and cook them gently for ten minutes, until they are soft but not brown. Do not hurry this step, because
most of the flavour comes from it. Add the garlic and cumin and stir for one minute more.

Rinse the lentils in cold water and check them for small stones. Tip them into the pot with the tomatoes and a litre and
a half of water. Bring everything to the boil, then lower the heat and let it simmer, partly covered, for half an hour.
If the soup becomes too thick, add more water. When the lentils are tender, crush some of them against the side of the
pot, squeeze in the lemon, and taste. It will probably need more salt than you expect. The soup keeps for three days in
the refrigerator, and is better on the second.
"""

_NEWS = """
Council Votes to Keep Library Open on Sundays

The town council voted seven to four on Tuesday night to keep the central library open on Sundays for at least another
year, reversing a decision that had drawn more than two thousand letters of complaint. The extra hours will cost about
$84,000, most of which will come from postponing repairs to the car park behind the town hall.

More than sixty residents spoke during the meeting, which lasted until after midnight. Many said that Sunday was the
only day on which they were free to visit. Others pointed out that the library is the one public building where people
can use a computer without paying. "I applied for eleven jobs from that room," said Daniel Okafor, 46, who now works as
a bus mechanic. "I would like it to be there for the next person."

Councillor Ruth Vance, who voted against the measure, said that she had no quarrel with the library but that the town
was spending money it did not have. Revenue from business taxes has fallen for three years in a row, and the finance
office expects a shortfall of nearly half a million dollars by June. "Every service we provide has people who love it,"
she said. "Sooner or later we are going to have to disappoint some of them." The council will take up the full budget at
its next meeting.
"""

_LETTER = """
Dear Anneke,

Thank you for the parcel, which arrived on Friday with only one corner crushed. The socks fit, the jam survived, and I
have already finished the book, although I guessed who did it by the fourth chapter. I am sorry that I have taken so
long to write. The new job has been harder than I let on over the phone, and by the evening I am usually good for
nothing but toast.

You asked what the flat is like. It is on the fifth floor, there is no lift, and the kitchen is so narrow that I have to
step into the hall to open the oven. But the bedroom window faces east over the railway yards, and in the morning the
light comes in across all those tracks and I forgive it everything. My neighbour is a retired dentist who plays the
cello badly and lends me tools.

Do you still plan to come in October? If you take the early train you will be here by lunch, and I can meet you at the
station. Bring a warm coat and shoes that you can walk in. Give my love to Pieter, and tell him that I have not
forgotten that I owe him a game of chess.

Yours ever, Sofie
"""

_ARITHMETIC = """
A Problem About Two Pumps

A tank holds 1,200 litres. One pump can fill it in 40 minutes, and a second pump can fill it in 60 minutes. How long
does it take if both pumps run together?

It is tempting to take the average and answer 50 minutes, but that cannot be right, since two pumps must be faster than
either one alone. Instead, work out how much each delivers in a minute. The first supplies 1,200 / 40 = 30 litres, and
the second supplies 1,200 / 60 = 20 litres. Together they supply 30 + 20 = 50 litres a minute, so the tank is full after
1,200 / 50 = 24 minutes. Notice that the size of the tank does not matter: if it were twice as large, both rates would
double, and the answer would still be 24 minutes.
"""

_ESSAY = """
On Keeping Old Maps

A map begins to go out of date on the day that it is printed. Roads are straightened, marshes are drained, and villages
are swallowed by the towns beside them. It might seem, then, that an old map is simply a bad one, and that a library
which keeps thousands of them is storing its mistakes. Historians take the opposite view. To them the differences are
the whole point, because a series of maps of the same place is one of the few records that show change directly.

Such evidence has to be read with care. Every map was made for a purpose, and it leaves out whatever did not serve that
purpose. An army wanted to know where horses could cross a stream. A landlord wanted to know who owed him rent, and for
which fields. Neither had much reason to record the footpaths by which ordinary people went to work, and so a blank
space does not prove that nothing was there. Mapmakers also copied from one another, and an error could survive for a
century because checking it meant a long and expensive journey.

Yet the practical uses are surprisingly many. Builders consult old maps to learn whether a site was once a quarry or a
rubbish pit. Lawyers use them to settle arguments over boundaries. Engineers who study floods look for streams that were
buried under streets long ago, since water tends to return to its former course. In each case the value of the document
is something that its maker could not have foreseen, which is perhaps the best argument for throwing away as little as
we can.
"""

_SUPPORT = """
Customer: Hello, I ordered a desk lamp two weeks ago and it still hasn't arrived. The order number is 58213.

Agent: I'm sorry to hear that. Let me look it up. I can see that order 58213 left our warehouse on the ninth, but the
courier returned it because the address was incomplete. We have you at 17 Alder Road. Is there a flat number?

Customer: Yes, it's flat 3B. I'm sure I typed that in.

Agent: You may well have, and I apologise for the trouble. I have changed the address to flat 3B, 17 Alder Road. I can
send the lamp again today at no charge, or I can give you a full refund. Which would you prefer?

Customer: Please send it again. Will it be here by Thursday? It's a present for my daughter.

Agent: It should arrive on Wednesday. You will get an email with a tracking number within the hour, and if the lamp has
not reached you by Thursday morning, reply to that email and we will refund the cost of delivery.
"""

_CODE = '''
The following function counts the words in a file and returns the most common ones.

def most_common_words(path, limit=10, min_length=3):
    """Return up to `limit` pairs of a word and its count, the most frequent first."""
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                word = word.strip(".,;:!?()")
                if len(word) >= min_length:
                    counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    return ranked[:limit]

for word, count in most_common_words("minutes.txt", limit=5):
    print(f"{word}: {count}")
'''

_WRAPPED = _STORY, _SCIENCE, _RECIPE, _NEWS, _LETTER, _ARITHMETIC, _ESSAY, _SUPPORT
PROSE = "\n\n".join([*(re.sub(r"(?<=.)\n(?=.)", " ", text.strip()) for text in _WRAPPED), _CODE.strip()])
